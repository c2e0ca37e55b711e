//! Sets of addresses, from which collective groups are made.

use std::ffi::{c_int, c_void};

use foldhash::HashSet;

use super::error::{Errno, Result, require};
use super::handle::{self, Handle, header};
use super::sys::*;
use super::table::{pointer, table};

/// What `fi_av_set_addr` gives. Joining needs nothing from it, since that call takes the set too.
const ADDRESS: fi_addr_t = FI_ADDR_NOTAVAIL - 1;

/// Every group can do every collective, so these change nothing.
const USES: u64 = (FI_BARRIER_SET | FI_BROADCAST_SET | FI_ALLTOALL_SET)
    | (FI_ALLREDUCE_SET | FI_ALLGATHER_SET | FI_REDUCE_SCATTER_SET)
    | (FI_REDUCE_SET | FI_SCATTER_SET | FI_GATHER_SET);

#[derive(Clone)]
pub struct AddressSet {
    pub vector: usize,
    /// In rank order.
    pub members: Vec<fi_addr_t>,
    index: HashSet<fi_addr_t>,
}

impl AddressSet {
    /// False if it was a member.
    fn add(&mut self, address: fi_addr_t) -> bool {
        let is_new = self.index.insert(address);
        self.members.extend(is_new.then_some(address));
        is_new
    }

    fn retain(&mut self, keeps: impl Fn(&fi_addr_t) -> bool) {
        self.members.retain(&keeps);
        self.index.retain(&keeps);
    }
}

static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_av_set = table!(fi_ops_av_set {
    set_union: union,
    intersect: intersect,
    diff: diff,
    insert: insert,
    remove: remove,
    addr: addr,
});

pub unsafe extern "C" fn open(
    av: *mut fid_av,
    attr: *mut fi_av_set_attr,
    out: *mut *mut fid_av_set,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_av_set` takes an open address vector, readable attributes and a writable `out`.
    unsafe {
        handle::open_under(av, out, |av| {
            let &fi_av_set_attr { start_addr, end_addr, stride, comm_key_size, flags, .. } =
                attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(flags & !(FI_UNIVERSE | USES) == 0, FI_EBADFLAGS)?;
            require(comm_key_size == 0, FI_ENOSYS)?;
            let (range, stride) = match (start_addr, end_addr) {
                _ if flags & FI_UNIVERSE != 0 => (0..FI_ADDR_NOTAVAIL, 1),
                (FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL) => (0..0, 1),
                (first, last) if first <= last && last != FI_ADDR_NOTAVAIL && stride > 0 => (first..last + 1, stride),
                _ => return Err(Errno(FI_EINVAL)),
            };
            let key = av.domain.with(|access| {
                let objects = access.sink();
                let is_named =
                    |address: &u64| range.contains(address) && (address - range.start).is_multiple_of(stride);
                let members: Vec<_> = objects.avs[av.key].indices().filter(is_named).collect();
                objects.sets.insert(AddressSet { vector: av.key, index: members.iter().copied().collect(), members })
            });
            Ok((fid_av_set { fid: header(FI_CLASS_AV_SET, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

/// The key of `set`, which must be a set of the same domain as `beside`.
///
/// # Safety
///
/// `set` is null or an open object.
pub unsafe fn key_of<F>(set: *const fid_av_set, beside: &Handle<F>) -> Result<usize> {
    // SAFETY: an open object starts with its `fid`, and only a set has this table.
    unsafe {
        require(set.as_ref().is_some_and(|set| set.fid.ops == pointer(&FID)), FI_EINVAL)?;
        beside.key_of::<fid_av_set>(set.cast_mut().cast())
    }
}

unsafe extern "C" fn close(set: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open set, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_av_set>(set, |set| {
            set.domain.with(|access| access.sink().sets.remove(set.key));
            Ok(())
        })
    }
}

/// # Safety
///
/// Both sets are open.
unsafe fn combine(
    set: *mut fid_av_set,
    other: *const fid_av_set,
    change: impl FnOnce(&mut AddressSet, &AddressSet),
) -> c_int {
    // SAFETY: both sets are open, and `key_of` checks the type of the second.
    unsafe {
        Handle::from_c(set).enter(|set| {
            let other = key_of(other, set)?;
            set.domain.with(|access| {
                let sets = &mut access.sink().sets;
                // The two may be one.
                let other = sets[other].clone();
                require(sets[set.key].vector == other.vector, FI_EINVAL)?;
                change(&mut sets[set.key], &other);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn union(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: `fi_av_set_union` takes two open sets.
    unsafe { combine(set, other, |set, other| other.members.iter().for_each(|&address| _ = set.add(address))) }
}

unsafe extern "C" fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: `fi_av_set_intersect` takes two open sets.
    unsafe { combine(set, other, |set, other| set.retain(|address| other.index.contains(address))) }
}

unsafe extern "C" fn diff(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
    // SAFETY: `fi_av_set_diff` takes two open sets.
    unsafe { combine(set, other, |set, other| set.retain(|address| !other.index.contains(address))) }
}

unsafe extern "C" fn insert(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
    // SAFETY: `fi_av_set_insert` takes an open set.
    unsafe { Handle::from_c(set) }.enter(|set| {
        set.domain.with(|access| {
            let objects = access.sink();
            let set = &mut objects.sets[set.key];
            objects.avs[set.vector].get(address)?;
            require(set.add(address), FI_EINVAL)
        })
    })
}

unsafe extern "C" fn remove(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
    // SAFETY: `fi_av_set_remove` takes an open set.
    unsafe { Handle::from_c(set) }.enter(|set| {
        set.domain.with(|access| {
            let set = &mut access.sink().sets[set.key];
            require(set.index.remove(&address), FI_EINVAL)?;
            set.members.retain(|member| *member != address);
            Ok(())
        })
    })
}

unsafe extern "C" fn addr(set: *mut fid_av_set, out: *mut fi_addr_t) -> c_int {
    // SAFETY: `fi_av_set_addr` takes an open set and an address to fill.
    unsafe { Handle::from_c(set).enter(|_| out.as_mut().map(|out| *out = ADDRESS).ok_or(Errno(FI_EINVAL))) }
}
