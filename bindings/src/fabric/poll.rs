//! Poll sets: one pass over the links for many queues and counters.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::counter::{self, Counts};
use super::cq;
use super::error::{Errno, Result, require};
use super::handle::{self, Handle, enter, header};
use super::objects::Objects;
use super::sys::*;
use super::table::{pointer, table};

#[derive(Default)]
pub struct PollSet(Vec<Member>);

struct Member {
    source: Source,
    /// The address of the application's context for it.
    context: usize,
    /// A counter's values when it was last reported.
    reported: Counts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Queue(usize),
    Counter(usize),
}

impl PollSet {
    pub fn holds(&self, source: Source) -> bool {
        self.0.iter().any(|member| member.source == source)
    }
}

static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_poll = table!(fi_ops_poll { poll: poll, poll_add: add, poll_del: delete });

pub unsafe extern "C" fn open(domain: *mut fid_domain, attr: *mut fi_poll_attr, out: *mut *mut fid_poll) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            require(attr.as_ref().is_none_or(|attr| attr.flags == 0), FI_EBADFLAGS)?;
            let key = domain.with(|access| access.sink().poll_sets.insert(PollSet::default()));
            Ok((fid_poll { fid: header(FI_CLASS_POLL, &FID, null_mut()), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(set: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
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
unsafe fn source(set: &Handle<fid_poll>, object: *mut fid) -> Result<Source> {
    // SAFETY: as the caller promises; an object's table proves its type, and that it is this provider's.
    unsafe {
        let table = object.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
        if table == pointer(&cq::FID) {
            return set.key_of::<fid_cq>(object).map(Source::Queue);
        }
        require(table == pointer(&counter::FID), FI_EINVAL)?;
        set.key_of::<fid_cntr>(object).map(Source::Counter)
    }
}

unsafe extern "C" fn add(set: *mut fid_poll, object: *mut fid, _flags: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        enter(set, |set| {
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
    // SAFETY: the caller's contract.
    unsafe {
        enter(set, |set| {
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
    // SAFETY: by the caller's contract `contexts` has `room` elements.
    unsafe {
        enter(set, |set| {
            require(room > 0 && !contexts.is_null(), FI_EINVAL)?;
            let found = set.domain.poll(|access| {
                let Objects { poll_sets, queues, counters, .. } = access.sink();
                let members = poll_sets[set.key].0.iter_mut();
                let with_news = members.filter_map(|Member { source, context, reported }| {
                    let has_news = match *source {
                        Source::Queue(key) => !queues[key].is_empty(),
                        Source::Counter(key) => counters[key].differs_from(reported),
                    };
                    has_news.then(|| with_exposed_provenance_mut(*context))
                });
                let mut count = 0;
                for context in with_news.take(room as usize) {
                    contexts.add(count).write(context);
                    count += 1;
                }
                (count > 0).then_some(count)
            });
            Ok(found.unwrap_or(0))
        })
    }
}
