//! What the members of a new window exchange, and their decision to have Hawser carry it.

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use hawser_transport::raw::{Blocks, Collective, Group, SharedSegment};
use hawser_transport::{Addressing, Error, RegionOptions};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::constants::is_open_mpi;
use super::control::Control;
use super::exposure::{Bounds, Exposure, HostSegment};
use super::messages::{Messages, Tag};
use super::{Flavor, Member, Window, attention, cross_memory, lock};
use crate::mpi::abi::{self, Handle};
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::request::Ledger;
use crate::mpi::{collective, host, job};

/// A member's memory in a window that the host has made.
#[derive(Clone, Copy)]
pub struct Memory {
    pub handle: Handle,
    pub flavor: Flavor,
    pub base: usize,
    pub size: usize,
    pub unit: isize,
}

/// What the first member on a host tells each of the others there.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Share {
    /// 0 if no segment could be passed.
    key: u64,
    segment_len: usize,
    /// Of the receiver's own memory.
    offset: usize,
}

/// What each member tells all the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    /// How far it has come: 0, or one of the constants.
    readiness: usize,
    base: usize,
    size: usize,
    unit: isize,
    /// Of its memory in the segment of its host.
    offset: usize,
    pid: usize,
    /// The address of its [`identity`].
    identity: usize,
}

/// A window in the making.
pub struct Meeting {
    rank: usize,
    key: u64,
    group: Group,
    messages: Messages,
    /// The segment of this host, and the offset of this member's memory there.
    segment: Option<(HostSegment, usize)>,
}

fn page_size() -> usize {
    // SAFETY: it only answers a question.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A number that tells a member's process from any other.
fn identity(key: u64, rank: usize) -> u64 {
    communicator::derive_context(key, rank as u64)
}

/// As far as the host would let operations reach. Only Open MPI holds them to the size of a created window, and
/// programs on the others get that size wrong unnoticed.
fn bounds(flavor: Flavor, base: usize, size: usize) -> Bounds {
    match flavor {
        Flavor::Allocated => Bounds { start: base, len: size.next_multiple_of(page_size()) },
        Flavor::Created if is_open_mpi() => Bounds { start: base, len: size },
        Flavor::Created | Flavor::Dynamic => Bounds::EVERYWHERE,
    }
}

impl Meeting {
    /// It sends nothing.
    pub fn new(comm: &Communicator) -> Result<Self, Error> {
        let key = comm.next_child_context();
        let group = collective::make_group(job::get(), &comm.members, key)?;
        Ok(Self { rank: comm.rank, key, group, messages: Messages::new(Arc::clone(&comm.members), key), segment: None })
    }

    pub fn is_on_one_host(&self) -> bool {
        self.group.local_ranks().len() == self.group.size()
    }

    /// Has the members on this host share a segment, in which this one gets `len` bytes. Gives their address, unless
    /// there is no segment.
    pub fn share_segment(&mut self, len: usize) -> Result<Option<usize>, Error> {
        let neighbours = self.group.local_ranks();
        let first = neighbours[0] as usize;
        let shared = if self.rank == first { self.make_segment(len)? } else { self.join_segment(first, len)? };
        let members = neighbours.len();
        self.segment = shared.map(|(mapping, offset)| (HostSegment { mapping, members }, offset));
        let Some((segment, offset)) = &self.segment else { return Ok(None) };
        let memory = segment.mapping.start().wrapping_add(*offset);
        if len > 0 {
            // SAFETY: the pages lie in the mapping. A forked child may read them, as it could the host's.
            unsafe { libc::madvise(memory.cast(), len, libc::MADV_DOFORK) };
        }
        Ok(Some(memory.expose_provenance()))
    }

    fn make_segment(&self, own_len: usize) -> Result<Option<(SharedSegment, usize)>, Error> {
        let neighbours = self.group.local_ranks();
        let pages = |len: usize| len.checked_next_multiple_of(page_size()).unwrap_or(usize::MAX);
        let own_offset = pages(neighbours.len() * size_of::<Control>());
        let mut segment_len = own_offset.saturating_add(pages(own_len));
        let mut offsets = Vec::new();
        // These messages also open the connections over which the segment is passed.
        for &rank in &neighbours[1..] {
            offsets.push(segment_len);
            segment_len = segment_len.saturating_add(pages(self.messages.receive(rank as usize, Tag::Segment)?));
        }
        let made = SharedSegment::create(segment_len).map_err(Error::from).inspect_err(explain).ok();
        for (&rank, offset) in neighbours[1..].iter().zip(offsets) {
            let peer = self.messages.peers[rank as usize];
            let pass = |file| job::get().domain.with(|access| access.pass_segment(peer, file)).inspect_err(explain);
            let key = made.as_ref().and_then(|(_, file)| pass(file).ok()).unwrap_or(0);
            self.messages.send(rank as usize, Tag::Segment, &Share { key, segment_len, offset })?;
        }
        Ok(made.map(|(mapping, _)| (mapping, own_offset)))
    }

    fn join_segment(&self, first: usize, len: usize) -> Result<Option<(SharedSegment, usize)>, Error> {
        self.messages.send(first, Tag::Segment, &len)?;
        let Share { key, segment_len, offset } = self.messages.receive(first, Tag::Segment)?;
        let peer = self.messages.peers[first];
        let attach = || job::get().domain.with(|access| access.attach_segment(peer, key, segment_len));
        Ok((key != 0)
            .then(attach)
            .and_then(|mapping| mapping.inspect_err(explain).ok())
            .map(|mapping| (mapping, offset)))
    }

    /// Tells the others of this member's `memory`, or that it has none to offer, and decides. `mapped_base` gives where
    /// a neighbour's memory is, if the host has mapped it.
    pub fn conclude(
        mut self,
        memory: Option<Memory>,
        mapped_base: impl Fn(usize) -> Option<usize>,
    ) -> Result<Decision, Error> {
        let identity = Box::new(identity(self.key, self.rank));
        let offset = self.segment.as_ref().map_or(0, |(_, offset)| *offset);
        let exposed = memory.and_then(|memory| self.expose(memory));
        let mine = memory.map_or_else(Offer::new_zeroed, |Memory { base, size, unit, .. }| Offer {
            readiness: if exposed.is_some() { Offer::READY } else { Offer::HAS_HOST_WINDOW },
            base,
            size,
            unit,
            offset,
            pid: std::process::id() as usize,
            identity: ptr::from_ref(&*identity).expose_provenance(),
        });
        let offers = self.exchange(&mine);
        let least = offers.as_ref().map_or(0, |offers| offers.iter().map(|offer| offer.readiness).min().unwrap_or(0));
        let (Some(memory), Some((exposure, host_group)), Offer::READY) = (memory, exposed.clone(), least) else {
            if let Some((_, host_group)) = exposed {
                withdraw(self.key, host_group);
            }
            return offers.map(|_| Decision::Host { all_have_window: least >= Offer::HAS_HOST_WINDOW });
        };

        let member = |(rank, offer)| self.member(memory.flavor, exposure.segment(), rank, offer, &mapped_base);
        let members = offers?.iter().enumerate().map(member).collect();
        let is_crowded = self.group.is_crowded();
        if memory.flavor != Flavor::Allocated && self.group.local_ranks().len() > 1 && !is_crowded {
            attention::add(&exposure);
        }
        Ok(Decision::Hawser(Box::new(Window {
            handle: memory.handle,
            flavor: memory.flavor,
            rank: self.rank,
            key: self.key,
            members,
            has_distant_members: !self.is_on_one_host(),
            is_crowded,
            exposure,
            _identity: identity,
            host_group,
            ledger: Ledger::new(self.group.size()),
            group: Mutex::new(self.group),
            messages: self.messages,
            epochs: Default::default(),
            idle_calls: 0.into(),
            unflushed_blocks: 0.into(),
        })))
    }

    fn place_of(&self, rank: usize) -> Option<usize> {
        self.group.local_ranks().binary_search(&(rank as u32)).ok()
    }

    /// Opens the memory to the other members, and gives the host's group of them.
    fn expose(&mut self, memory: Memory) -> Option<(Arc<Exposure>, Handle)> {
        host::functions! {
            Win_get_group(window: Handle, group: *mut Handle);
        }
        let ((segment, _), place) = (self.segment.take()?, self.place_of(self.rank)?);
        let bounds = bounds(memory.flavor, memory.base, memory.size);
        // SAFETY: the segment begins with the controls, and the program has offered the memory until it is freed.
        let exposure = Arc::new(unsafe { Exposure::new(segment, place, bounds) });
        // SAFETY: the others use the control only once they have this member's offer.
        unsafe { exposure.control().initialize() }.then_some(())?;
        // SAFETY: the window is live.
        let host_group = abi::get().output(|group| unsafe { Win_get_group(memory.handle, group) })?;
        if let Err(error) = self.register(&exposure, memory.flavor, bounds) {
            explain(&error);
            withdraw(self.key, host_group);
            return None;
        }
        Some((exposure, host_group))
    }

    /// Makes the regions that some member may send requests to.
    fn register(&self, exposure: &Arc<Exposure>, flavor: Flavor, bounds: Bounds) -> Result<(), Error> {
        job::get().domain.with(|access| {
            if flavor != Flavor::Allocated || !self.is_on_one_host() {
                let options = RegionOptions::default().with_key(self.key).with_addressing(Addressing::Virtual);
                // SAFETY: members name only bytes of the window, and the region is closed when that is freed.
                unsafe { access.register(ptr::with_exposed_provenance_mut(bounds.start), bounds.len, options, 0) }?;
                access.set_service(self.key, Arc::clone(exposure) as _)?;
            }
            if !self.is_on_one_host() {
                let options = RegionOptions::default().with_key(lock::region_key(self.key));
                // SAFETY: members use only atomics on the word, and the region is closed before it is unmapped.
                unsafe { access.register(exposure.control().lock.0.as_ptr().cast(), size_of::<u64>(), options, 0) }?;
            }
            Ok(())
        })
    }

    fn exchange(&mut self, mine: &Offer) -> Result<Vec<Offer>, Error> {
        let job = job::get();
        let mut all = vec![Offer::new_zeroed(); self.group.size()];
        let (input, output) = (mine.as_bytes().as_ptr().into(), all.as_mut_bytes().as_mut_ptr().into());
        let allgather = Collective::Allgather { input, output, blocks: Blocks::Equal(size_of::<Offer>()) };
        // SAFETY: the group is this domain's, there is room for each member's offer, and any bytes are one.
        job.with_wait_policy(|policy| unsafe { job.domain.collective(&mut self.group, &allgather, policy) })?;
        Ok(all)
    }

    fn member(
        &self,
        flavor: Flavor,
        segment: &HostSegment,
        rank: usize,
        offer: &Offer,
        mapped_base: impl Fn(usize) -> Option<usize>,
    ) -> Member {
        let &Offer { base, size, unit, .. } = offer;
        let control: Option<NonNull<Control>> = self.place_of(rank).map(|place| segment.control(place));
        let in_segment = || segment.mapping.start().wrapping_add(offer.offset).expose_provenance();
        let mapped_base = match flavor {
            _ if rank == self.rank => Some(base),
            Flavor::Allocated => control.map(|_| mapped_base(rank).unwrap_or_else(in_segment)),
            Flavor::Created | Flavor::Dynamic => None,
        };
        let pid = offer.pid as libc::pid_t;
        let is_reached = control.is_some()
            && mapped_base.is_none()
            && cross_memory::finds(pid, offer.identity, identity(self.key, rank));
        let pid = if is_reached { pid } else { 0 }.into();
        let bounds = bounds(flavor, base, size);
        Member { rank, base, size, unit, bounds, mapped_base, pid, control, epoch: Default::default() }
    }
}

impl Offer {
    const HAS_HOST_WINDOW: usize = 1;
    const READY: usize = 2;
}

pub enum Decision {
    Hawser(Box<Window>),
    /// Some member cannot use Hawser for this window, or the host has failed to make it there.
    Host {
        all_have_window: bool,
    },
}

/// Closes a window's memory to the other members.
pub fn withdraw(key: u64, host_group: Handle) {
    for key in [key, lock::region_key(key)] {
        // A window has only the regions that it needs.
        let _ = job::get().domain.close_region(key);
    }
    // SAFETY: this reference to the group is Hawser's own, and is not used again.
    unsafe { host::Group_free(&mut abi::get().store(host_group)) };
}

fn explain(error: &Error) {
    tracing::warn!("a window stays with the MPI: {error}");
}
