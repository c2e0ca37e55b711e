//! Groups, and the way a collective call goes into one.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hawser_transport::raw::{Collective, Group, WaitPolicy};

use super::argument::{input, output, require, timeout};
use super::endpoint::{enter, hawser_endpoint};
use super::events::Context;
use super::peers::{hawser_peer, peer_list};
use super::result::{Result, boundary, code, hawser_result};

/// As the context of a collective: the call is to block until it ends, and give its result in place of an event.
pub const HAWSER_BLOCKING: *mut c_void = -2isize as *mut c_void;

/// What a thread does now and then while it is blocked in a collective. It may use Hawser, but not that group.
pub type hawser_idle = Option<unsafe extern "C" fn(data: *mut c_void)>;

/// Endpoints that make collective calls together. One thread at a time may use it.
///
/// All members make the same calls in the same order, and each call is `HAWSER_BLOCKING` at all of them or at none.
/// After any failure but `HAWSER_INVALID_ARGUMENT`, every call on the group fails, at every member.
pub struct hawser_group {
    endpoint: *const hawser_endpoint,
    group: Group,
    timeout: Option<Duration>,
    idle: hawser_idle,
    idle_data: *mut c_void,
}

/// What a member knows of its group.
#[repr(C)]
pub struct hawser_group_info {
    /// Its place among the members.
    pub rank: usize,
    /// How many members there are.
    pub size: usize,
    /// The bytes that it has written to the memory that the members on its host share. Its peers' counters have the rest.
    pub shared_bytes: u64,
}

/// # Safety
///
/// `group` is null, or open and this thread's alone for `'a`.
#[inline(always)]
unsafe fn exclusive<'a>(group: *mut hawser_group) -> Result<&'a mut hawser_group> {
    require(!group.is_null(), "the group is null")?;
    // SAFETY: the group is not null, so it is a live box that no other thread is using.
    Ok(unsafe { &mut *group })
}

/// Runs or starts the collective that `describe` gives for this member.
///
/// # Safety
///
/// `group` is null, or open and this thread's alone. The memory that the collective names is lent until it ends.
#[inline(always)]
pub unsafe fn call<'a>(
    group: *mut hawser_group,
    context: *mut c_void,
    describe: impl FnOnce(&Group) -> Result<Collective<'a>>,
) -> hawser_result {
    // SAFETY: `exclusive` and `run` have this function's requirements of the group and of the memory.
    code(unsafe { exclusive(group).and_then(|group| group.run(&describe(&group.group)?, context)) })
}

impl hawser_group {
    pub(super) fn open(endpoint: &hawser_endpoint, group: Group) -> *mut Self {
        endpoint.groups.fetch_add(1, Relaxed);
        Box::into_raw(Box::new(Self { endpoint, group, timeout: None, idle: None, idle_data: std::ptr::null_mut() }))
    }

    /// # Safety
    ///
    /// The memory that `collective` names is lent until it ends.
    unsafe fn run(&mut self, collective: &Collective<'_>, context: *mut c_void) -> Result {
        let Self { endpoint, ref mut group, timeout, idle, idle_data } = *self;
        // SAFETY: an endpoint cannot be closed while it has groups. The collective's memory is lent, and `idle` is the
        // function that `hawser_group_set_idle` was given for `idle_data`.
        unsafe {
            let domain = &enter(endpoint)?.domain;
            if context == HAWSER_BLOCKING {
                let mut hook = idle.map(|idle| {
                    move || {
                        idle(idle_data);
                        false
                    }
                });
                let policy = WaitPolicy::timeout(timeout).with_hook(hook.as_mut().map(|hook| hook as _));
                domain.collective(group, collective, policy)
            } else {
                domain.with(|access| access.start_collective(group, collective, timeout, Context::with_event(context)?))
            }
        }
    }
}

/// Makes a group of `count` peers in rank order, the endpoint's own among them. It sends nothing, and never waits.
///
/// Every member gives the same members and `id`, which together name the group. So ids need only differ between groups
/// of the same members; never use that of a failed group again with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_open(
    endpoint: *mut hawser_endpoint,
    members: *const hawser_peer,
    count: usize,
    id: u64,
    group: *mut *mut hawser_group,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint, `count` members and a group pointer to fill.
        let (endpoint, members, made) = unsafe { (enter(endpoint)?, peer_list(members, count)?, output(group)?) };
        let group = endpoint.domain.with(|access| access.group(endpoint.id, &members, id))?;
        made.write(hawser_group::open(endpoint, group));
        Ok(())
    })
}

/// Frees a group without waiting. Collectives that were started carry on, and slower members finish theirs.
///
/// Closing null does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_close(group: *mut hawser_group) -> hawser_result {
    boundary(|| {
        // SAFETY: the group was boxed when it was opened, nothing may use it now, and its endpoint is still open.
        unsafe {
            if let Some(endpoint) = group.as_ref().map(|group| &*group.endpoint) {
                drop(Box::from_raw(group));
                endpoint.groups.fetch_sub(1, Relaxed);
            }
        }
        Ok(())
    })
}

/// Fails the group at every member, for one that cannot make the next call. The others get `HAWSER_MEMBER_LOST`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_abandon(group: *mut hawser_group) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h allows one thread at a time on a group, and an endpoint outlives its groups.
        let (group, endpoint) =
            unsafe { exclusive(group).and_then(|group| Ok((&group.group, enter(group.endpoint)?))) }?;
        endpoint.domain.with(|access| access.abandon_group(group));
        Ok(())
    })
}

/// Limits how long each later collective of this member may wait. At first there is no limit.
///
/// One that runs out fails with `HAWSER_TIMED_OUT`, and at the other members with `HAWSER_MEMBER_TIMED_OUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_set_timeout(group: *mut hawser_group, timeout_ms: c_int) -> hawser_result {
    // SAFETY: hawser.h allows one thread at a time on an open group.
    code(unsafe { exclusive(group) }.map(|group| group.timeout = timeout(timeout_ms)))
}

/// Has blocking collectives call `idle` once they have waited some microseconds, and then at least every millisecond.
///
/// That lets a runtime keep its other traffic moving. Null stops it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_set_idle(
    group: *mut hawser_group,
    idle: hawser_idle,
    data: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h allows one thread at a time on an open group.
    code(unsafe { exclusive(group) }.map(|group| {
        group.idle = idle;
        group.idle_data = data;
    }))
}

/// Gives this member's rank, the group's size and a counter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_group_query(group: *const hawser_group, info: *mut hawser_group_info) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open group and an `info` to fill.
        let (hawser_group { group, .. }, info) = unsafe { (input(group, "the group is null")?, output(info)?) };
        info.write(hawser_group_info { rank: group.rank(), size: group.size(), shared_bytes: group.shared_bytes() });
        Ok(())
    })
}
