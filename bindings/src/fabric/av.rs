//! Address avs. A map and a table are the same thing here: an `fi_addr_t` is an index.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::slice;
use std::sync::Arc;

use hawser_transport::Address;

use super::eq::{self, EqEntry, EventQueue};
use super::error::{Errno, Result, boundary, require};
use super::handle::{self, Access, Handle, bind_once, header};
use super::output::{write_bytes, write_text};
use super::sys::*;
use super::table::{pointer, table};
use super::{av_set, endpoint, name};

#[derive(Default)]
pub struct AddressVector {
    addresses: Vec<Option<Address>>,
    /// Indices of removed addresses. A table must hand out the lowest unused one.
    vacant: BTreeSet<usize>,
    /// Whether it was opened with `FI_EVENT`, so that insertions are reported to `events`.
    is_asynchronous: bool,
    events: Option<Arc<EventQueue>>,
}

impl AddressVector {
    pub fn get(&self, index: fi_addr_t) -> Result<&Address> {
        self.addresses.get(index as usize).and_then(Option::as_ref).ok_or(Errno(FI_EINVAL))
    }

    /// The indices in use.
    pub fn indices(&self) -> impl Iterator<Item = fi_addr_t> {
        (0..).zip(&self.addresses).filter_map(|(index, address)| address.as_ref().map(|_| index))
    }

    fn insert(&mut self, address: Address) -> fi_addr_t {
        let index = self.vacant.pop_first().unwrap_or_else(|| {
            self.addresses.push(None);
            self.addresses.len() - 1
        });
        self.addresses[index] = Some(address);
        index as fi_addr_t
    }

    fn remove(&mut self, index: fi_addr_t) -> Result {
        self.addresses.get_mut(index as usize).and_then(Option::take).ok_or(Errno(FI_EINVAL))?;
        self.vacant.insert(index as usize);
        Ok(())
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close, bind: bind } unsupported { control, ops_open });

static OPS: fi_ops_av = table!(fi_ops_av {
    insert: insert,
    insertsvc: insertsvc,
    insertsym: insertsym,
    remove: remove,
    lookup: lookup,
    straddr: straddr,
    av_set: av_set::open,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_av_open` takes an open domain, attributes that it may change, and a writable `out`.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_mut().ok_or(Errno(FI_EINVAL))?;
            // MPICH takes a named vector that opens for one that another process has filled.
            require(attr.name.is_null() && attr.flags & !(FI_SYMMETRIC | FI_EVENT) == 0, FI_ENOSYS)?;
            require(attr.type_ <= FI_AV_TABLE, FI_EINVAL)?;
            if attr.type_ == FI_AV_UNSPEC {
                attr.type_ = FI_AV_TABLE;
            }
            let vector = AddressVector { is_asynchronous: attr.flags & FI_EVENT != 0, ..Default::default() };
            let key = domain.with(|access| access.sink().avs.insert(vector));
            Ok((fid_av { fid: header(FI_CLASS_AV, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(av: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open address vector, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_av>(av, |av| {
            av.domain.with(|access| {
                let objects = access.sink();
                require(objects.endpoints.iter().all(|(_, endpoint)| endpoint.vector != Some(av.key)), FI_EBUSY)?;
                require(objects.sets.iter().all(|(_, set)| set.vector != av.key), FI_EBUSY)?;
                objects.avs.remove(av.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn bind(av: *mut fid, eq: *mut fid, flags: u64) -> c_int {
    // SAFETY: `fi_av_bind` takes an open address vector and an open object.
    unsafe {
        Handle::from_c(av.cast::<fid_av>()).enter(|av| {
            require(flags == 0, FI_EBADFLAGS)?;
            let events = eq::events_of(eq)?.clone();
            av.domain.with(|access| bind_once(&mut access.sink().avs[av.key].events, events))
        })
    }
}

/// An address, or why the application's is none.
type Candidate = std::result::Result<Address, String>;

unsafe extern "C" fn insert(
    av: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_av_insert` takes an open address vector, and each of its arrays is null or has `count` elements.
    unsafe {
        insert_all(av, indices, flags, context, || {
            require(count == 0 || !addresses.is_null(), FI_EINVAL)?;
            let bytes = (0..count).map(|i| &*addresses.cast::<[u8; Address::LEN]>().add(i));
            Ok(bytes.map(|bytes| Address::from_bytes(bytes).map_err(|error| error.to_string())).collect())
        })
    }
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    index: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_av_insertsvc` takes what `fi_av_insertsym` does for one node and one service.
    unsafe { insertsym(av, node, 1, service, 1, index, flags, context) }
}

unsafe extern "C" fn insertsym(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_av_insertsym` takes two strings, and each array is null or has an element for each service of each
    // node.
    unsafe {
        insert_all(av, indices, flags, context, || {
            let (node, service) = name::text(node).zip(name::text(service)).ok_or(Errno(FI_EINVAL))?;
            require(nodes.checked_mul(services.max(1)).is_some_and(|count| c_int::try_from(count).is_ok()), FI_EINVAL)?;
            let mut candidates = Vec::new();
            for step in 0..nodes {
                let node = name::nth_node(node, step).ok_or(Errno(FI_EINVAL))?;
                let place = name::resolve(Some(&node), Some(service), 0);
                candidates.extend((0..services).map(|ports| name::peer_at(place.clone()?, ports)));
            }
            Ok(candidates)
        })
    }
}

/// The body of every insertion. `candidates` runs outside the domain's lock, since it may look names up.
///
/// # Safety
///
/// `av` is open. `indices`, and with `FI_SYNC_ERR` `context`, are null or have an element for each candidate.
unsafe fn insert_all(
    av: *mut fid_av,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
    candidates: impl FnOnce() -> Result<Vec<Candidate>>,
) -> c_int {
    let errors = if flags & FI_SYNC_ERR != 0 { context.cast::<c_int>() } else { std::ptr::null_mut() };
    let eq_entry = |data: usize| EqEntry::new(av, context, data as u64);
    // SAFETY: `av` is open, and `i` is below the number of candidates, for which both arrays have room.
    unsafe {
        Handle::from_c(av).enter(|av| {
            require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
            let candidates = candidates()?;
            let (events, inserted) = av.domain.with(|access| {
                let vector = &mut access.sink().avs[av.key];
                let events =
                    vector.is_asynchronous.then(|| vector.events.clone().ok_or(Errno(FI_ENOEQ))).transpose()?;
                let (count, mut inserted) = (candidates.len(), Vec::new());
                for (i, candidate) in candidates.into_iter().enumerate() {
                    let index = candidate.map(|address| vector.insert(address)).map_err(|why| match &events {
                        Some(events) => events.report_failure(eq_entry(i), Errno(FI_EINVAL), why),
                        None => tracing::warn!("fi_av_insert skips address {i} of {count}: {why}"),
                    });
                    inserted.extend(index);
                    if !errors.is_null() {
                        errors.add(i).write(if index.is_ok() { 0 } else { FI_EINVAL as c_int });
                    }
                    if !indices.is_null() {
                        indices.add(i).write(index.unwrap_or(FI_ADDR_NOTAVAIL));
                    }
                }
                introduce(access, av.key, &inserted).map(|()| (events, inserted))
            })?;
            for key in av.domain.with(|access| users(access, av.key)) {
                endpoint::wire_up(&av.domain, key, &inserted)?;
            }
            let Some(events) = events else { return Ok(inserted.len()) };
            events.report(FI_AV_COMPLETE, eq_entry(inserted.len()));
            Ok(0)
        })
    }
}

/// Tells the endpoints that use `vector` of its new addresses.
fn introduce(access: &mut Access, vector: usize, addresses: &[fi_addr_t]) -> Result {
    users(access, vector).into_iter().try_for_each(|key| endpoint::resolve_sources(access, key, addresses))
}

/// The endpoints that are bound to `vector`.
fn users(access: &mut Access, vector: usize) -> Vec<usize> {
    let endpoints = access.sink().endpoints.iter();
    endpoints.filter(|(_, endpoint)| endpoint.vector == Some(vector)).map(|(key, _)| key).collect()
}

unsafe extern "C" fn remove(av: *mut fid_av, indices: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: `fi_av_remove` takes an open address vector and `count` indices.
    unsafe {
        Handle::from_c(av).enter(|av| {
            require(flags == 0, FI_EBADFLAGS)?;
            require(count == 0 || !indices.is_null(), FI_EINVAL)?;
            av.domain.with(|access| {
                let objects = access.sink();
                (0..count).map(|i| indices.add(i).read()).try_for_each(|index| {
                    let users = objects.endpoints.iter_mut().filter(|(_, endpoint)| endpoint.vector == Some(av.key));
                    users.for_each(|(_, endpoint)| endpoint.peers.forget(index));
                    objects.avs[av.key].remove(index)
                })
            })
        })
    }
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `fi_av_lookup` takes an open address vector, and `*len` writable bytes at `out`.
    unsafe {
        Handle::from_c(av).enter(|av| {
            let bytes = av.domain.with(|access| access.sink().avs[av.key].get(index).map(Address::to_bytes))?;
            // Unlike `fi_getname`, this call truncates without an error.
            write_bytes(&bytes, out, len).map(drop)
        })
    }
}

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    address: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: `fi_av_straddr` takes a whole address, and `*len` writable bytes at `out`.
    let code: c_int = boundary(|| unsafe {
        require(!address.is_null() && !len.is_null(), FI_EINVAL)?;
        let text = match Address::from_bytes(slice::from_raw_parts(address.cast(), Address::LEN)) {
            Ok(address) => format!("hawser://{address}"),
            Err(error) => error.to_string(),
        };
        write_text(text.as_bytes(), out, *len);
        *len = text.len() + 1;
        Ok(())
    });
    if code == 0 { out } else { std::ptr::null() }
}
