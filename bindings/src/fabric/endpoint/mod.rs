//! Endpoints: opening, binding and closing them, and their options.

#[deny(unsafe_code)]
mod peers;
#[deny(unsafe_code)]
mod state;

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{EndpointId, Sink};
use hawser_transport::{Address, Error};
pub use peers::{peer, resolve_sources, wire_up};
pub use state::{Direction, FiEndpoint};

use super::error::{Errno, Result, print_error, require};
use super::handle::{self, Access, Domain, Handle, bind_once, header};
use super::objects::Operation;
use super::output::write_bytes;
use super::sys::*;
use super::table::{pointer, table};
use super::{atomic, av, caps, collective, counter, cq, eq, group, mr, msg, name, rma, tagged};

/// Delivers the sends that endpoint `key` has accepted and drops its receives, unless that has been done.
pub fn drain(domain: &Domain, key: usize) {
    let id = domain.with(|access| {
        let objects = access.sink();
        let endpoint = objects.endpoints.get_mut(key)?;
        objects.endpoint_keys.remove(&endpoint.id);
        endpoint.begin_close().then_some(endpoint.id)
    });
    if let Some(id) = id {
        // What could not be delivered has been logged, and the endpoint is gone either way.
        let _ = domain.close_endpoint(id);
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close, bind: bind, control: control } unsupported { ops_open });

static OPS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: getopt, setopt: setopt } unsupported {
    tx_ctx, rx_ctx, rx_size_left, tx_size_left,
});

static CM: fi_ops_cm = table!(fi_ops_cm { getname: getname, setname: setname, join: group::join } unsupported {
    getpeer, connect, listen, accept, reject, shutdown,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_endpoint` takes an open domain, an `fi_info` whose pointers are null or readable, and a writable
    // `out`.
    unsafe {
        handle::open(domain, out, |domain| {
            let info = info.as_ref().ok_or(Errno(FI_EINVAL))?;
            let is_rdm = info.ep_attr.as_ref().is_none_or(|attr| matches!(attr.type_, FI_EP_UNSPEC | FI_EP_RDM));
            require(is_rdm, FI_EINVAL)?;
            let caps = caps::granted(info.caps).or(Err(Errno(FI_EINVAL)))?;
            let tx_flags = info.tx_attr.as_ref().map_or(0, |attr| attr.op_flags);
            let rx_flags = info.rx_attr.as_ref().map_or(0, |attr| attr.op_flags);
            let source = name::address(info.src_addr, info.src_addrlen)?.unwrap_or_else(name::anywhere);
            let own_key = info.ep_attr.as_ref().map(|attr| name::key(attr.auth_key, attr.auth_key_size)).transpose()?;
            domain.with(|access| {
                let auth_key =
                    own_key.filter(|key| !key.is_empty()).unwrap_or_else(|| access.sink().config.auth_key.clone());
                let id = listen(access, source, &auth_key)?;
                let endpoint = FiEndpoint::new(id, caps, [tx_flags, rx_flags], auth_key);
                let objects = access.sink();
                let key = objects.endpoints.insert(endpoint);
                objects.endpoint_keys.insert(id, key);
                Ok((descriptor(context), key))
            })
        })
    }
}

/// Opens the transport's endpoint for `source`.
fn listen(access: &mut Access, source: Address, auth_key: &[u8]) -> Result<EndpointId> {
    let opened = if source == name::anywhere() {
        access.open_endpoint()
    } else {
        access.open_endpoint_at(&name::with_key(source, auth_key))
    };
    opened.map_err(|error| {
        // A server may try one port after another, so this is not printed.
        if error.is_address_in_use() {
            return Errno(FI_EADDRINUSE);
        }
        print_error(format_args!("cannot open an endpoint: {error}"));
        error.into()
    })
}

fn descriptor(context: *mut c_void) -> fid_ep {
    fid_ep {
        fid: header(FI_CLASS_EP, &FID, context),
        ops: pointer(&OPS),
        cm: pointer(&CM),
        msg: pointer(&msg::OPS),
        rma: pointer(&rma::OPS),
        tagged: pointer(&tagged::OPS),
        atomic: pointer(&atomic::OPS),
        collective: pointer(&collective::OPS),
    }
}

unsafe extern "C" fn close(ep: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open endpoint, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_ep>(ep, |ep| {
            let has_groups =
                |access: &mut Access| access.sink().groups.iter().any(|(_, group)| group.endpoint == ep.key);
            require(!ep.domain.with(has_groups), FI_EBUSY)?;
            drain(&ep.domain, ep.key);
            ep.domain.with(|access| access.sink().endpoints.remove(ep.key));
            Ok(())
        })
    }
}

/// Runs `change` on the state of `ep`.
///
/// # Safety
///
/// `ep` is an open endpoint.
unsafe fn configure(ep: *mut fid, change: impl FnOnce(&mut FiEndpoint) -> Result) -> c_int {
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep.cast::<fid_ep>()) }
        .enter(|ep| ep.domain.with(|access| change(&mut access.sink().endpoints[ep.key])))
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: `fi_ep_bind` takes two open objects. An object's table proves its type, and that it is this provider's.
    unsafe {
        Handle::from_c(ep.cast::<fid_ep>()).enter(|ep| {
            let table = other.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
            ep.domain.with(|access| {
                let endpoint = &mut access.sink().endpoints[ep.key];
                endpoint.check_binding()?;
                if table == pointer(&cq::FID) {
                    endpoint.bind_queue(ep.key_of::<fid_cq>(other)?, flags)
                } else if table == pointer(&counter::FID) {
                    endpoint.bind_counter(ep.key_of::<fid_cntr>(other)?, flags)
                } else if table == pointer(&av::FID) {
                    bind_once(&mut endpoint.vector, ep.key_of::<fid_av>(other)?)
                } else {
                    bind_once(&mut endpoint.events, eq::events_of(other)?.clone())
                }
            })?;
            if table == pointer(&counter::FID) && flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
                mr::count_in_all_regions(&ep.domain);
            }
            Ok(())
        })
    }
}

fn enable(domain: &Domain, key: usize) -> Result {
    let addresses = domain.with(|access| {
        let objects = access.sink();
        objects.endpoints[key].enable()?;
        let vector = objects.endpoints[key].vector.ok_or(Errno(FI_ENOAV))?;
        let addresses: Vec<_> = objects.avs[vector].indices().collect();
        resolve_sources(access, key, &addresses).map(|()| addresses)
    })?;
    wire_up(domain, key, &addresses)
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: `fi_control` takes an open endpoint, and the argument of both flag commands is a `uint64_t`.
    unsafe {
        if command as u32 == FI_ENABLE {
            return Handle::from_c(ep.cast::<fid_ep>()).enter(|ep| enable(&ep.domain, ep.key));
        }
        configure(ep, |endpoint| match command as u32 {
            FI_GETOPSFLAG => {
                let flags = argument.cast::<u64>().as_mut().ok_or(Errno(FI_EINVAL))?;
                *flags = *endpoint.op_flags(*flags)?.0;
                Ok(())
            }
            FI_SETOPSFLAG => {
                let flags = *argument.cast::<u64>().as_ref().ok_or(Errno(FI_EINVAL))?;
                let (op_flags, allowed) = endpoint.op_flags(flags)?;
                require(flags & !(allowed | FI_TRANSMIT | FI_RECV) == 0, FI_EBADFLAGS)?;
                *op_flags = flags & allowed;
                Ok(())
            }
            _ => Err(Errno(FI_ENOSYS)),
        })
    }
}

fn check_option(level: c_int, name: c_int) -> Result {
    require((level as u32, name as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)
}

unsafe extern "C" fn getopt(ep: *mut fid, level: c_int, name: c_int, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `fi_getopt` takes an open endpoint, and `*len` writable bytes at `out`.
    unsafe {
        configure(ep, |endpoint| {
            check_option(level, name)?;
            require(write_bytes(&endpoint.min_multi_recv.to_ne_bytes(), out, len)?, FI_ETOOSMALL)
        })
    }
}

unsafe extern "C" fn setopt(ep: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: `fi_setopt` takes an open endpoint, and `len` readable bytes at `value`.
    unsafe {
        configure(ep, |endpoint| {
            check_option(level, name)?;
            require(!value.is_null() && len == size_of::<usize>(), FI_EINVAL)?;
            endpoint.min_multi_recv = value.cast::<usize>().read_unaligned();
            Ok(())
        })
    }
}

unsafe extern "C" fn getname(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `fi_getname` takes an open endpoint, and `*len` writable bytes at `out`.
    unsafe {
        Handle::from_c(ep.cast::<fid_ep>()).enter(|ep| {
            let address = ep.domain.with(|access| {
                let id = access.sink().endpoints[ep.key].id;
                access.address(id)
            })?;
            require(write_bytes(&address.to_bytes(), out, len)?, FI_ETOOSMALL)
        })
    }
}

/// Moves an endpoint that is not yet enabled to a well-known address.
unsafe extern "C" fn setname(ep: *mut fid, address: *mut c_void, len: usize) -> c_int {
    // SAFETY: `fi_setname` takes an open endpoint, and `len` readable bytes at `address`.
    unsafe {
        Handle::from_c(ep.cast::<fid_ep>()).enter(|ep| {
            let source = name::address(address, len)?.ok_or(Errno(FI_EINVAL))?;
            let old = ep.domain.with(|access| {
                access.sink().endpoints[ep.key].check_binding()?;
                let auth_key = access.sink().endpoints[ep.key].auth_key.clone();
                let id = listen(access, source, &auth_key)?;
                let objects = access.sink();
                let old = std::mem::replace(&mut objects.endpoints[ep.key].id, id);
                objects.endpoint_keys.remove(&old);
                objects.endpoint_keys.insert(id, ep.key);
                Ok::<_, Errno>(old)
            })?;
            Ok(ep.domain.close_endpoint(old)?)
        })
    }
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: `fi_cancel` takes an open endpoint. The context is only compared.
    unsafe { Handle::from_c(ep.cast::<fid_ep>()) }.enter(|ep| {
        ep.domain.with(|access| {
            let is_it = |operation: &Operation| operation.context == context.addr();
            let FiEndpoint { id, ref mut orphaned_receives, .. } = access.sink().endpoints[ep.key];
            let Some(position) = orphaned_receives.iter().position(is_it) else {
                return require(access.cancel(id, context.addr() as u64), FI_ENOENT);
            };
            let operation = orphaned_receives.swap_remove(position);
            access.sink().received(operation, None, Err(Error::Canceled), true);
            access.notify();
            Ok(())
        })
    })
}
