//! Poll sets: one pass over the links for many queues and counters.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::counter::{self, Counts};
use super::cq;
use super::error::{Errno, Result, require};
use super::handle::{self, Handle, header};
use super::objects::Objects;
use super::sys::*;
use super::table::{pointer, table};

#[derive(Default)]
pub struct PollSet(Vec<Member>);

struct Member {
    source: Pollable,
    /// The address of the application's context for it.
    context: usize,
    /// A counter's values when it was last reported.
    reported: Counts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pollable {
    Queue(usize),
    Counter(usize),
}

impl PollSet {
    pub fn holds(&self, source: Pollable) -> bool {
        self.0.iter().any(|member| member.source == source)
    }
}

static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_poll = table!(fi_ops_poll { poll: poll, poll_add: add, poll_del: delete });

pub unsafe extern "C" fn open(domain: *mut fid_domain, attr: *mut fi_poll_attr, out: *mut *mut fid_poll) -> c_int {
    // SAFETY: `fi_poll_open` takes an open domain, null or readable attributes, and a writable `out`.
    unsafe {
        handle::open(domain, out, |domain| {
            require(attr.as_ref().is_none_or(|attr| attr.flags == 0), FI_EBADFLAGS)?;
            let key = domain.with(|access| access.sink().poll_sets.insert(PollSet::default()));
            Ok((fid_poll { fid: header(FI_CLASS_POLL, &FID, null_mut()), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(set: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open poll set, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_poll>(set, |set| {
            set.domain.with(|access| access.sink().poll_sets.remove(set.key));
            Ok(())
        })
    }
}

/// # Safety
///
/// `object` is null or open.
unsafe fn source(set: &Handle<fid_poll>, object: *mut fid) -> Result<Pollable> {
    // SAFETY: `object` is null or open. Its table proves its type, and that it is this provider's.
    unsafe {
        let table = object.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
        if table == pointer(&cq::FID) {
            return set.key_of::<fid_cq>(object).map(Pollable::Queue);
        }
        require(table == pointer(&counter::FID), FI_EINVAL)?;
        set.key_of::<fid_cntr>(object).map(Pollable::Counter)
    }
}

unsafe extern "C" fn add(set: *mut fid_poll, object: *mut fid, _flags: u64) -> c_int {
    // SAFETY: `fi_poll_add` takes an open set and an open object, which `source` has found not to be null.
    unsafe {
        Handle::from_c(set).enter(|set| {
            let source = source(set, object)?;
            set.domain.with(|access| {
                let set = &mut access.sink().poll_sets[set.key];
                require(!set.holds(source), FI_EALREADY)?;
                set.0.push(Member {
                    source,
                    context: (*object).context.expose_provenance(),
                    reported: Counts::default(),
                });
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn delete(set: *mut fid_poll, object: *mut fid, _flags: u64) -> c_int {
    // SAFETY: `fi_poll_del` takes an open set and an open object.
    unsafe {
        Handle::from_c(set).enter(|set| {
            let source = source(set, object)?;
            set.domain.with(|access| {
                let PollSet(members) = &mut access.sink().poll_sets[set.key];
                members.remove(members.iter().position(|member| member.source == source).ok_or(Errno(FI_ENOENT))?);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, room: c_int) -> c_int {
    // SAFETY: `fi_poll` takes an open set and `room` writable contexts, and no more are written.
    unsafe {
        Handle::from_c(set).enter(|set| {
            require(room > 0 && !contexts.is_null(), FI_EINVAL)?;
            let found = set.domain.poll(|access| {
                let Objects { poll_sets, queues, counters, .. } = access.sink();
                let members = poll_sets[set.key].0.iter_mut();
                let ready = members.filter_map(|Member { source, context, reported }| {
                    let is_ready = match *source {
                        Pollable::Queue(key) => !queues[key].is_empty(),
                        Pollable::Counter(key) => counters[key].differs_from(reported),
                    };
                    is_ready.then(|| with_exposed_provenance_mut(*context))
                });
                let mut count = 0;
                for context in ready.take(room as usize) {
                    contexts.add(count).write(context);
                    count += 1;
                }
                (count > 0).then_some(count)
            });
            Ok(found.unwrap_or(0))
        })
    }
}
