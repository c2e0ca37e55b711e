//! The collectives that only move data. They go by bytes, since ranks may use different datatypes.
//!
//! To work in place, a rank stages its whole buffer as it stands, and gives Hawser its own block of that.

#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};
use std::slice;

use crate::abi::Handle;
use crate::call::{Call, Outcome, Stop};
use crate::entry::Array;
use crate::hawser::{HAWSER_BLOCKING, hawser_block};
use crate::staging::{MOST_PACKED, Run, Staged};

/// A buffer, a count and a datatype.
type Typed = (*mut c_void, i64, Handle);

/// How a buffer with a block for each rank is divided.
enum Spread {
    /// The length of a block, and all of them.
    Equal(usize, Run),
    Varied(Vec<Run>),
}

impl Spread {
    #[inline(always)]
    fn equal(call: &Call<'_>, block: Typed) -> Outcome<Self> {
        let block = equal_block(call, block)?;
        Ok(Self::Equal(block.len, block.times(call.size())?))
    }

    /// Displacements count elements.
    unsafe fn varied(
        call: &Call<'_>,
        buffer: *mut c_void,
        counts: Array<impl Copy + TryInto<i64>>,
        displacements: Array<impl Copy + TryInto<i64>>,
        datatype: Handle,
    ) -> Outcome<Self> {
        let datatype = call.layer.datatypes.describe(&call.layer.abi, datatype);
        // SAFETY: by MPI's rules each array has an item for each rank.
        let places = unsafe { counts.items(call.size())?.zip(displacements.items(call.size())?) };
        Stop::unless(!call.is_in_place(buffer))?;
        let run = |(count, displacement): (i64, i64)| {
            let Some(datatype) = datatype else { return Stop::unless(count == 0).map(|()| Run::default()) };
            let offset = (displacement as isize).wrapping_mul(datatype.extent);
            Run::of(buffer.cast::<u8>().wrapping_offset(offset), count, datatype)
        };
        places.map(run).collect::<Outcome<_>>().map(Self::Varied)
    }

    /// Displacements count bytes, and each block has a datatype of its own.
    unsafe fn mixed(
        call: &Call<'_>,
        buffer: *mut c_void,
        counts: Array<impl Copy + TryInto<i64>>,
        displacements: Array<impl Copy + TryInto<i64>>,
        datatypes: *const Handle,
    ) -> Outcome<Self> {
        Stop::unless(!call.is_in_place(buffer) && !datatypes.is_null())?;
        // SAFETY: by MPI's rules each array has an item for each rank.
        unsafe {
            let places = counts.items(call.size())?.zip(displacements.items(call.size())?).enumerate();
            let run = |(rank, (count, offset)): (usize, (i64, i64))| {
                Run::new(
                    call,
                    buffer.wrapping_byte_offset(offset as isize),
                    count,
                    call.layer.abi.read(datatypes, rank),
                )
            };
            places.map(run).collect::<Outcome<_>>().map(Self::Varied)
        }
    }

    /// What a rank other than the root has, in a collective whose blocks are like `own`.
    #[inline(always)]
    fn unseen(own: &Run) -> Outcome<Self> {
        Stop::unless(own.len <= MOST_PACKED).map(|()| Self::Equal(own.len, Run::default()))
    }

    #[inline(always)]
    fn is_unseen(&self) -> bool {
        self.runs().is_empty()
    }

    #[inline(always)]
    fn runs(&self) -> &[Run] {
        match self {
            Self::Equal(_, all) => slice::from_ref(all),
            Self::Varied(runs) => runs,
        }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.runs().iter().fold(0, |sum, run| sum.saturating_add(run.len))
    }

    #[inline(always)]
    fn len_of(&self, rank: usize) -> usize {
        match self {
            Self::Equal(len, _) => *len,
            Self::Varied(runs) => runs[rank].len,
        }
    }

    /// The blocks of a varied one as they were staged.
    #[inline(always)]
    fn blocks(&self, staged: &Staged<'_>) -> Option<Vec<hawser_block>> {
        matches!(self, Self::Varied(_)).then(|| staged.blocks())
    }
}

/// A block whose length all ranks know, so that they can agree to leave one to MPI that might be too long to pack.
#[inline(always)]
fn equal_block(call: &Call<'_>, (buffer, count, datatype): Typed) -> Outcome<Run> {
    let run = Run::new(call, buffer, count, datatype)?;
    Stop::unless(run.len <= MOST_PACKED).map(|()| run)
}

#[inline(always)]
pub unsafe fn barrier(call: &Call<'_>) -> Outcome {
    // SAFETY: the group is open.
    call.carrier()?.run(|api, group| unsafe { api.hawser_barrier(group, HAWSER_BLOCKING) })
}

#[inline(always)]
pub unsafe fn bcast(
    call: &Call<'_>,
    buffer: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    root: c_int,
) -> Outcome {
    let (root, run) = (call.root(root)?, equal_block(call, (buffer, count.into(), datatype))?);
    let is_root = call.rank() == root;
    call.bytes.set(if is_root { run.len } else { 0 });
    let carrier = call.carrier()?;
    // SAFETY: by MPI's rules.
    unsafe {
        let staged = Staged::new(call, slice::from_ref(&run), is_root)?;
        carrier.run(|api, group| api.hawser_broadcast(group, root, staged.at(0), run.len, HAWSER_BLOCKING))?;
        if is_root { Ok(()) } else { staged.deliver(call) }
    }
}

/// The collectives between each rank's own block and a whole that has them all.
#[derive(Clone, Copy)]
enum Flow {
    Gather { root: usize },
    Scatter { root: usize },
    Allgather,
}

/// How much the root of an `MPI_Scatterv` sends this rank. Programs often give their buffer's size as the receive count.
fn scattered_len(call: &Call<'_>, root: usize, whole: &Spread) -> Outcome<usize> {
    let (lens, mut own) = (whole.runs().iter().map(|run| run.len).collect::<Vec<_>>(), 0usize);
    // SAFETY: the root has a length for each rank, and no other rank's are read.
    call.carrier()?.run(|api, group| unsafe {
        api.hawser_scatter(group, root, lens.as_ptr().cast(), (&raw mut own).cast(), size_of_val(&own), HAWSER_BLOCKING)
    })?;
    Ok(own)
}

impl Flow {
    /// `whole` is asked only where its arguments matter.
    #[inline(always)]
    unsafe fn run(
        self,
        call: &Call<'_>,
        own: Typed,
        is_varied: bool,
        whole: impl FnOnce() -> Outcome<Spread>,
    ) -> Outcome {
        let (mut own, whole) = match self {
            Self::Gather { root } | Self::Scatter { root } if root != call.rank() => {
                let own = Run::new(call, own.0, own.1, own.2)?;
                (Some(own), if is_varied { Spread::Varied(Vec::new()) } else { Spread::unseen(&own)? })
            }
            // In place, its own block lies in the whole.
            _ => ((!call.is_in_place(own.0)).then(|| Run::new(call, own.0, own.1, own.2)).transpose()?, whole()?),
        };
        if let (Self::Scatter { root }, true) = (self, is_varied) {
            let len = scattered_len(call, root, &whole)?;
            own = own.map(|own| own.first(len)).transpose()?;
        } else if let Some(own) = own.filter(|own| !whole.is_unseen() && own.len != whole.len_of(call.rank())) {
            // All ranks see the same in an allgather of equal blocks.
            Stop::unless(is_varied || !matches!(self, Self::Allgather))?;
            let lens = [own.len, whole.len_of(call.rank())];
            let [sent, expected] = if matches!(self, Self::Scatter { .. }) { [lens[1], lens[0]] } else { lens };
            return call.refuse_lengths(sent, expected);
        }
        let (len, gathers) =
            (own.map_or_else(|| whole.len_of(call.rank()), |own| own.len), !matches!(self, Self::Scatter { .. }));
        call.bytes.set(if gathers { len } else { whole.len() });
        let carrier = call.carrier()?;
        // SAFETY: by MPI's rules.
        unsafe {
            let apart = Staged::new(call, own.as_slice(), gathers)?;
            let staged = Staged::new(call, whole.runs(), !gathers || own.is_none())?;
            let blocks = whole.blocks(&staged);
            let in_place = || blocks.as_ref().map_or((call.rank() * len) as isize, |blocks| blocks[call.rank()].offset);
            let (own, all) = (if own.is_some() { apart.at(0) } else { staged.at(in_place()) }, staged.at(0));
            carrier.run(|api, group| match (self, blocks.as_ref().map(Vec::as_ptr)) {
                (Self::Gather { root }, None) => api.hawser_gather(group, root, own, all, len, HAWSER_BLOCKING),
                (Self::Gather { root }, Some(blocks)) => {
                    api.hawser_gatherv(group, root, own, len, all, blocks, HAWSER_BLOCKING)
                }
                (Self::Scatter { root }, None) => api.hawser_scatter(group, root, all, own, len, HAWSER_BLOCKING),
                (Self::Scatter { root }, Some(blocks)) => {
                    api.hawser_scatterv(group, root, all, blocks, own, len, HAWSER_BLOCKING)
                }
                (Self::Allgather, None) => api.hawser_allgather(group, own, all, len, HAWSER_BLOCKING),
                (Self::Allgather, Some(blocks)) => api.hawser_allgatherv(group, own, all, blocks, HAWSER_BLOCKING),
            })?;
            if gathers { staged } else { apart }.deliver(call)
        }
    }
}

pub unsafe fn gather<C: Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: C,
    received_type: Handle,
    root: c_int,
) -> Outcome {
    let whole = || Spread::equal(call, (output, received.into(), received_type));
    // SAFETY: by MPI's rules.
    unsafe { Flow::Gather { root: call.root(root)? }.run(call, (input, sent.into(), sent_type), false, whole) }
}

pub unsafe fn gatherv<C: Copy + Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: Array<C>,
    displacements: Array<impl Copy + TryInto<i64>>,
    received_type: Handle,
    root: c_int,
) -> Outcome {
    // SAFETY: by MPI's rules.
    unsafe {
        let whole = || Spread::varied(call, output, received, displacements, received_type);
        Flow::Gather { root: call.root(root)? }.run(call, (input, sent.into(), sent_type), true, whole)
    }
}

pub unsafe fn scatter<C: Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: C,
    received_type: Handle,
    root: c_int,
) -> Outcome {
    let whole = || Spread::equal(call, (input, sent.into(), sent_type));
    // SAFETY: by MPI's rules.
    unsafe {
        Flow::Scatter { root: call.root(root)? }.run(call, (output, received.into(), received_type), false, whole)
    }
}

pub unsafe fn scatterv<C: Copy + Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: Array<C>,
    displacements: Array<impl Copy + TryInto<i64>>,
    sent_type: Handle,
    output: *mut c_void,
    received: C,
    received_type: Handle,
    root: c_int,
) -> Outcome {
    // SAFETY: by MPI's rules.
    unsafe {
        let whole = || Spread::varied(call, input, sent, displacements, sent_type);
        Flow::Scatter { root: call.root(root)? }.run(call, (output, received.into(), received_type), true, whole)
    }
}

pub unsafe fn allgather<C: Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: C,
    received_type: Handle,
) -> Outcome {
    let whole = || Spread::equal(call, (output, received.into(), received_type));
    // SAFETY: by MPI's rules.
    unsafe { Flow::Allgather.run(call, (input, sent.into(), sent_type), false, whole) }
}

pub unsafe fn allgatherv<C: Copy + Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: Array<C>,
    displacements: Array<impl Copy + TryInto<i64>>,
    received_type: Handle,
) -> Outcome {
    // SAFETY: by MPI's rules.
    unsafe {
        let whole = || Spread::varied(call, output, received, displacements, received_type);
        Flow::Allgather.run(call, (input, sent.into(), sent_type), true, whole)
    }
}

/// `sent` is asked only if `input` is not `MPI_IN_PLACE`.
#[inline(always)]
unsafe fn exchange(
    call: &Call<'_>,
    input: *mut c_void,
    sent: impl FnOnce() -> Outcome<Spread>,
    received: Spread,
) -> Outcome {
    let apart = if call.is_in_place(input) { None } else { Some(sent()?) };
    let sent = apart.as_ref().unwrap_or(&received);
    let len = sent.len_of(call.rank());
    if len != received.len_of(call.rank()) {
        // All ranks see the same of equal blocks.
        Stop::unless(matches!(received, Spread::Varied(_)))?;
        return call.refuse_lengths(len, received.len_of(call.rank()));
    }
    call.bytes.set(sent.len());
    let carrier = call.carrier()?;
    // SAFETY: by MPI's rules.
    unsafe {
        let output = Staged::new(call, received.runs(), apart.is_none())?;
        let input = apart.as_ref().map(|sent| Staged::new(call, sent.runs(), true)).transpose()?;
        let input = input.as_ref().unwrap_or(&output);
        carrier.run(|api, group| match sent.blocks(input).zip(received.blocks(&output)) {
            None => api.hawser_alltoall(group, input.at(0), output.at(0), len, HAWSER_BLOCKING),
            Some((sent, received)) => api.hawser_alltoallv(
                group,
                input.at(0),
                sent.as_ptr(),
                output.at(0),
                received.as_ptr(),
                HAWSER_BLOCKING,
            ),
        })?;
        output.deliver(call)
    }
}

#[inline(always)]
pub unsafe fn alltoall<C: Into<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: C,
    sent_type: Handle,
    output: *mut c_void,
    received: C,
    received_type: Handle,
) -> Outcome {
    let received = Spread::equal(call, (output, received.into(), received_type))?;
    // SAFETY: by MPI's rules.
    unsafe { exchange(call, input, || Spread::equal(call, (input, sent.into(), sent_type)), received) }
}

pub unsafe fn alltoallv<C: Copy + TryInto<i64>, D: Copy + TryInto<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: Array<C>,
    sent_at: Array<D>,
    sent_type: Handle,
    output: *mut c_void,
    received: Array<C>,
    received_at: Array<D>,
    received_type: Handle,
) -> Outcome {
    // SAFETY: by MPI's rules.
    unsafe {
        let received = Spread::varied(call, output, received, received_at, received_type)?;
        exchange(call, input, || Spread::varied(call, input, sent, sent_at, sent_type), received)
    }
}

pub unsafe fn alltoallw<C: Copy + TryInto<i64>, D: Copy + TryInto<i64>>(
    call: &Call<'_>,
    input: *mut c_void,
    sent: Array<C>,
    sent_at: Array<D>,
    sent_types: *const Handle,
    output: *mut c_void,
    received: Array<C>,
    received_at: Array<D>,
    received_types: *const Handle,
) -> Outcome {
    // SAFETY: by MPI's rules.
    unsafe {
        let received = Spread::mixed(call, output, received, received_at, received_types)?;
        exchange(call, input, || Spread::mixed(call, input, sent, sent_at, sent_types), received)
    }
}
