//! Endpoints: their bindings, options and peers.

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{EndpointId, Sink};
use hawser_transport::{Error, Peer};

use super::error::{Errno, Result, complain, require};
use super::handle::{self, Access, Domain, enter, header};
use super::objects::Operation;
use super::output::write_bytes;
use super::sys::*;
use super::table::{pointer, table};
use super::{av, counter, cq, info, msg, tagged, unsupported};

const DEFAULT_MIN_MULTI_RECV: usize = 64;

/// Where the completions of one direction go.
#[derive(Clone, Copy)]
pub struct Side {
    pub queue: Option<u32>,
    pub counter: Option<u32>,
    /// The flags of calls that take none.
    pub op_flags: u64,
    /// `FI_COMPLETION`, unless completion is selective.
    pub forced_flags: u64,
}

impl Side {
    fn new(op_flags: u64) -> Self {
        Self { queue: None, counter: None, op_flags, forced_flags: 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Binding,
    Enabled,
    Drained,
}

pub struct Endpoint {
    pub id: EndpointId,
    pub tx: Side,
    pub rx: Side,
    pub vector: Option<usize>,
    pub min_multi_recv: usize,
    caps: u64,
    phase: Phase,
    /// The peers used so far, by `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    /// Receives from peers that have closed their endpoints. They wait to be canceled rather than fail, because a
    /// correct MPI program may still have one posted when the other rank finalizes.
    pub unanswerable: Vec<Operation>,
}

impl Endpoint {
    #[inline(always)]
    pub fn check_enabled(&self) -> Result {
        require(self.phase == Phase::Enabled, FI_EOPBADSTATE)
    }

    /// Whether a receive's source address counts.
    #[inline(always)]
    pub fn is_directed(&self) -> bool {
        self.caps & FI_DIRECTED_RECV != 0
    }

    /// Follows the removal of `address` from the address vector.
    pub fn forget(&mut self, address: fi_addr_t) {
        if let Some(peer) = self.peers.get_mut(address as usize) {
            *peer = None;
        }
    }

    /// The text of `error`, with the name by which the application knows the peer.
    pub fn explain(&self, error: &Error) -> String {
        let address = match error {
            Error::Peer(failure) => self.peers.iter().position(|peer| *peer == Some(failure.peer)),
            _ => None,
        };
        address.map_or_else(|| error.to_string(), |address| format!("fi_addr {address}: {error}"))
    }

    /// The sides that `FI_TRANSMIT` and `FI_RECV` in `flags` name.
    fn sides(&mut self, flags: u64) -> impl Iterator<Item = &mut Side> {
        [(FI_TRANSMIT, &mut self.tx), (FI_RECV, &mut self.rx)]
            .into_iter()
            .filter_map(move |(flag, side)| (flags & flag != 0).then_some(side))
    }

    fn bind_queue(&mut self, queue: usize, flags: u64) -> Result {
        require(flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) == 0, FI_EBADFLAGS)?;
        require(self.sides(flags).all(|side| side.queue.is_none()), FI_EINVAL)?;
        for side in self.sides(flags) {
            side.queue = Some(queue as u32);
            side.forced_flags = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    fn bind_counter(&mut self, counter: usize, flags: u64) -> Result {
        // MPICH binds a counter for one-sided operations even where there are none to count.
        const ONE_SIDED: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        require(flags & !(FI_TRANSMIT | FI_RECV | ONE_SIDED) == 0, FI_EBADFLAGS)?;
        require(self.sides(flags).all(|side| side.counter.is_none()), FI_EINVAL)?;
        self.sides(flags).for_each(|side| side.counter = Some(counter as u32));
        Ok(())
    }

    fn bind_vector(&mut self, vector: usize) -> Result {
        require(self.vector.is_none(), FI_EINVAL)?;
        self.vector = Some(vector);
        Ok(())
    }

    fn enable(&mut self) -> Result {
        require(self.phase != Phase::Drained, FI_EOPBADSTATE)?;
        require(self.vector.is_some(), FI_ENOAV)?;
        require(self.sides(self.caps).all(|side| side.queue.or(side.counter).is_some()), FI_ENOCQ)?;
        self.phase = Phase::Enabled;
        Ok(())
    }

    /// The default flags of the one side that `flags` names, and those that it may have.
    fn op_flags(&mut self, flags: u64) -> Result<(&mut u64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&mut self.tx.op_flags, info::TX_OP_FLAGS)),
            FI_RECV => Ok((&mut self.rx.op_flags, info::RX_OP_FLAGS)),
            _ => Err(Errno(FI_EINVAL)),
        }
    }
}

/// The peer at `address` of the enabled endpoint `key`.
#[inline(always)]
pub fn peer(access: &mut Access, key: usize, address: fi_addr_t) -> Result<Peer> {
    match access.sink().endpoints[key].peers.get(address as usize) {
        Some(&Some(peer)) => Ok(peer),
        _ => meet(access, key, address),
    }
}

/// The transport learns of a peer on first use, so that a large address vector costs only its addresses.
#[cold]
fn meet(access: &mut Access, key: usize, index: fi_addr_t) -> Result<Peer> {
    let objects = access.sink();
    let endpoint = &objects.endpoints[key];
    endpoint.check_enabled()?;
    let id = endpoint.id;
    let address = objects.vectors[endpoint.vector.ok_or(Errno(FI_ENOAV))?].get(index)?.clone();
    let peer = access.insert(id, &address)?;
    let peers = &mut access.sink().endpoints[key].peers;
    peers.resize(peers.len().max(index as usize + 1), None);
    peers[index as usize] = Some(peer);
    Ok(peer)
}

/// Delivers the sends that endpoint `key` has accepted and drops its receives, unless that has been done.
pub fn drain(domain: &Domain, key: usize) {
    let id = domain.with(|access| {
        let endpoint = access.sink().endpoints.get_mut(key).filter(|endpoint| endpoint.phase != Phase::Drained)?;
        endpoint.phase = Phase::Drained;
        endpoint.peers.clear();
        // What a closing endpoint leaves unfinished yields no completion: its contexts may be gone already.
        (endpoint.tx, endpoint.rx) = (Side::new(0), Side::new(0));
        Some(endpoint.id)
    });
    if let Some(id) = id {
        // What could not be delivered has been logged, and the endpoint is gone either way.
        let _ = domain.close_endpoint(id);
    }
}

static FID: fi_ops = table!(fi_ops { close: close, bind: bind, control: control } unsupported { ops_open });

static OPS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: getopt, setopt: setopt } unsupported {
    tx_ctx, rx_ctx, rx_size_left, tx_size_left,
});

static CM: fi_ops_cm = table!(fi_ops_cm { getname: getname } unsupported {
    setname, getpeer, connect, listen, accept, reject, shutdown, join,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            let info = info.as_ref().ok_or(Errno(FI_EINVAL))?;
            let is_rdm = info.ep_attr.as_ref().is_none_or(|attr| matches!(attr.type_, FI_EP_UNSPEC | FI_EP_RDM));
            require(is_rdm, FI_EINVAL)?;
            let caps = info::granted(info.caps).or(Err(Errno(FI_EINVAL)))?;
            let tx = Side::new(info.tx_attr.as_ref().map_or(0, |attr| attr.op_flags & info::TX_OP_FLAGS));
            let rx = Side::new(info.rx_attr.as_ref().map_or(0, |attr| attr.op_flags & info::RX_OP_FLAGS));
            let key = domain.with(|access| add(access, caps, tx, rx))?;
            Ok((descriptor(context), key))
        })
    }
}

fn add(access: &mut Access, caps: u64, tx: Side, rx: Side) -> Result<usize> {
    let id = access.open_endpoint().inspect_err(|error| complain(format_args!("cannot open an endpoint: {error}")))?;
    let (phase, min_multi_recv) = (Phase::Binding, DEFAULT_MIN_MULTI_RECV);
    Ok(access.sink().endpoints.insert(Endpoint {
        id,
        tx,
        rx,
        vector: None,
        min_multi_recv,
        caps,
        phase,
        peers: Vec::new(),
        unanswerable: Vec::new(),
    }))
}

fn descriptor(context: *mut c_void) -> fid_ep {
    fid_ep {
        fid: header(FI_CLASS_EP, &FID, context),
        ops: pointer(&OPS),
        cm: pointer(&CM),
        msg: pointer(&msg::OPS),
        rma: pointer(&unsupported::RMA),
        tagged: pointer(&tagged::OPS),
        atomic: pointer(&unsupported::ATOMIC),
        collective: pointer(&unsupported::COLLECTIVE),
    }
}

unsafe extern "C" fn close(ep: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::close::<fid_ep>(ep, |ep| {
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
unsafe fn configure(ep: *mut fid, change: impl FnOnce(&mut Endpoint) -> Result) -> c_int {
    // SAFETY: as the caller promises.
    unsafe { enter(ep.cast::<fid_ep>(), |ep| ep.domain.with(|access| change(&mut access.sink().endpoints[ep.key]))) }
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's contract; an object's table proves its type, and that it is this provider's.
    unsafe {
        enter(ep.cast::<fid_ep>(), |ep| {
            let table = other.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
            ep.domain.with(|access| {
                let endpoint = &mut access.sink().endpoints[ep.key];
                require(endpoint.phase == Phase::Binding, FI_EOPBADSTATE)?;
                if table == pointer(&cq::FID) {
                    endpoint.bind_queue(ep.key_of::<fid_cq>(other)?, flags)
                } else if table == pointer(&counter::FID) {
                    endpoint.bind_counter(ep.key_of::<fid_cntr>(other)?, flags)
                } else if table == pointer(&av::FID) {
                    endpoint.bind_vector(ep.key_of::<fid_av>(other)?)
                } else {
                    Err(Errno(FI_EINVAL))
                }
            })
        })
    }
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: by the caller's contract the argument of both flag commands is a `uint64_t`.
    unsafe {
        configure(ep, |endpoint| match command as u32 {
            FI_ENABLE => endpoint.enable(),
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
    // SAFETY: the caller's contract.
    unsafe {
        configure(ep, |endpoint| {
            check_option(level, name)?;
            require(write_bytes(&endpoint.min_multi_recv.to_ne_bytes(), out, len)?, FI_ETOOSMALL)
        })
    }
}

unsafe extern "C" fn setopt(ep: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: by the caller's contract `value` has `len` bytes.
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
    // SAFETY: the caller's contract.
    unsafe {
        enter(ep.cast::<fid_ep>(), |ep| {
            let address = ep.domain.with(|access| {
                let id = access.sink().endpoints[ep.key].id;
                access.address(id)
            })?;
            require(write_bytes(&address.to_bytes(), out, len)?, FI_ETOOSMALL)
        })
    }
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        enter(ep.cast::<fid_ep>(), |ep| {
            ep.domain.with(|access| {
                let is_it = |operation: &Operation| operation.context == context.addr();
                let Endpoint { id, ref mut unanswerable, .. } = access.sink().endpoints[ep.key];
                let Some(position) = unanswerable.iter().position(is_it) else {
                    return require(access.cancel(id, is_it), FI_ENOENT);
                };
                let operation = unanswerable.swap_remove(position);
                access.sink().received(operation, None, Err(Error::Canceled), true);
                access.notify();
                Ok(())
            })
        })
    }
}
