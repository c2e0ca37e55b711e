//! Joining and leaving collective groups.

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{Collective, Group, Sink};
use hawser_transport::{Error, Peer};

use super::eq::EqEntry;
use super::error::{Errno, Result, require};
use super::handle::{self, Access, Handle, header};
use super::objects::{Objects, Operation};
use super::sys::*;
use super::table::table;
use super::{av_set, endpoint, transmit};

/// Sets a group's `fi_addr_t` apart from a peer's.
const GROUP: fi_addr_t = 1 << 62;

/// An endpoint's part in a group.
pub struct Membership {
    pub endpoint: usize,
    /// In rank order.
    members: Vec<fi_addr_t>,
    /// Absent for an endpoint that joined only as a member of the parent group, and while it is lent to a call.
    group: Option<Group>,
    /// Until it is reported: a number that no other join of the domain has, and the event.
    joining: Option<(usize, EqEntry)>,
}

/// Where the group at `address` of `endpoint` is in [`Objects::groups`].
fn key_at(objects: &Objects, endpoint: usize, address: fi_addr_t) -> Result<usize> {
    let key = usize::try_from(address ^ GROUP).or(Err(Errno(FI_EINVAL)))?;
    require(objects.groups.get(key).is_some_and(|membership| membership.endpoint == endpoint), FI_EINVAL)?;
    Ok(key)
}

/// Starts the collective that `plan` makes for the group at `address` of `endpoint`. That gets the members in rank
/// order, and the endpoint's rank.
///
/// # Safety
///
/// The collective's buffers are lent until it completes.
pub unsafe fn start(
    access: &mut Access,
    endpoint: usize,
    address: fi_addr_t,
    operation: Operation,
    plan: impl FnOnce(&[fi_addr_t], usize) -> Result<Collective<'static>>,
) -> Result {
    let key = key_at(access.sink(), endpoint, address)?;
    let Membership { members, group, .. } = &mut access.sink().groups[key];
    let collective = plan(members, group.as_ref().ok_or(Errno(FI_EINVAL))?.rank())?;
    let mut group = group.take().ok_or(Errno(FI_EINVAL))?;
    // SAFETY: this function requires that the collective's buffers are lent until it completes.
    let started = unsafe { access.start_collective(&mut group, &collective, None, operation) };
    access.sink().groups[key].group = Some(group);
    started.or_else(|error| transmit::report_refusal(access, operation, error))
}

static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

pub unsafe extern "C" fn join(
    ep: *mut fid_ep,
    target: *const c_void,
    flags: u64,
    out: *mut *mut fid_mc,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_join_collective` takes an open endpoint and a writable `out`, and passes an `fi_collective_addr` as
    // the target. `*out` is read only once it has been written.
    unsafe {
        let opened: c_int = handle::open_under(ep, out, |ep| {
            require(flags & FI_COLLECTIVE != 0, FI_ENOSYS)?;
            let target = target.cast::<fi_collective_addr>().as_ref().ok_or(Errno(FI_EINVAL))?;
            let set = av_set::key_of(target.set, ep)?;
            let key = ep.domain.with(|access| create_group(access, ep.key, set, target.coll_addr))?;
            Ok((fid_mc { fid: header(FI_CLASS_MC, &FID, context), fi_addr: GROUP | key as u64 }, key))
        });
        if opened != 0 {
            return opened;
        }
        // The event names the handle, so it can be prepared only now.
        Handle::from_c(*out).enter(|mc| {
            mc.domain.with(|access| await_members(access, mc.key, EqEntry::new(*out, context, 0)));
            Ok(())
        })
    }
}

/// Makes the group of the addresses in `set`, which takes no traffic.
fn create_group(access: &mut Access, key: usize, set: usize, parent: fi_addr_t) -> Result<usize> {
    let objects = access.sink();
    let (endpoint, set) = (&objects.endpoints[key], &objects.sets[set]);
    endpoint.check_enabled()?;
    require(endpoint.events.is_some() || objects.events.is_some(), FI_ENOEQ)?;
    require(endpoint.vector == Some(set.vector), FI_EINVAL)?;
    let (id, members, has_parent) = (endpoint.id, set.members.clone(), key_at(objects, key, parent).is_ok());
    let peers = members.iter().map(|&address| endpoint::peer(access, key, address)).collect::<Result<Vec<Peer>>>()?;
    let own_address = access.address(id)?;
    // When a group is divided, all its members make the call.
    let group = if has_parent && !peers.contains(&access.insert(id, &own_address)?) {
        None
    } else {
        // Members join the groups of one list in one order, so counting gives each group the same number everywhere.
        let number = access.sink().endpoints[key].joins.get(&peers).map_or(0, |count| *count);
        let group = access.group(id, &peers, number)?;
        access.sink().endpoints[key].joins.insert(peers, number + 1);
        Some(group)
    };
    Ok(access.sink().groups.insert(Membership { endpoint: key, members, group, joining: None }))
}

/// Reports `eq_entry` once every member has joined.
fn await_members(access: &mut Access, key: usize, eq_entry: EqEntry) {
    let objects = access.sink();
    objects.joins += 1;
    let Membership { endpoint, group, joining, .. } = &mut objects.groups[key];
    *joining = Some((objects.joins, eq_entry));
    let (endpoint, operation) = (*endpoint, Operation::join(*endpoint, key, objects.joins));
    if group.is_none() {
        return access.sink().sent(operation, Ok(()));
    }
    // SAFETY: a barrier has no buffers.
    let started = unsafe { start(access, endpoint, GROUP | key as u64, operation, |_, _| Ok(Collective::Barrier)) };
    if started.is_err() {
        access.sink().sent(operation, Err(Error::Closed));
    }
}

/// The barrier of the join with `number` has ended. It is not reported if its group has been closed.
#[cold]
pub fn joined(objects: &mut Objects, key: usize, number: usize, result: std::result::Result<(), Error>) {
    let Some(membership) = objects.groups.get_mut(key) else { return };
    let Some((_, eq_entry)) = membership.joining.take_if(|(awaited, _)| *awaited == number) else { return };
    let endpoint = &objects.endpoints[membership.endpoint];
    let Some(events) = endpoint.events.as_ref().or(objects.events.as_ref()) else { return };
    match result {
        Ok(()) => events.report(FI_JOIN_COMPLETE, eq_entry),
        Err(error) => events.report_failure(eq_entry, Errno::from(&error), endpoint.explain(&error)),
    }
}

unsafe extern "C" fn close(mc: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open group, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_mc>(mc, |mc| {
            mc.domain.with(|access| access.sink().groups.remove(mc.key));
            Ok(())
        })
    }
}
