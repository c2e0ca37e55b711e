//! The InfiniBand extensions, which all come through one variadic entry. `extension.c` reads their arguments.

use std::ffi::{CStr, c_int, c_void};

use dapl_core::{Atomic, Error, PeerId};
use slotmap::{Key, KeyData};

use super::ep::DatEp;
use super::error::{Failure, NOT_IMPLEMENTED, Out, Result, boundary};
use super::sys::*;
use super::transfer::{Dto, remote};
use super::{attributes, counters, handle, ia, lock};

/// Points to a C `va_list`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Arguments(*mut c_void);

type Handler = unsafe extern "C" fn(DAT_HANDLE, DAT_EXTENDED_OP, Arguments) -> DAT_RETURN;

// Each reader takes the next argument, which must be of its type.
unsafe extern "C" {
    safe fn extension_entry(to: Handler) -> DAT_HANDLE_EXTENDEDOP_FUNC;
    #[link_name = "extension_int"]
    fn int(from: Arguments) -> c_int;
    #[link_name = "extension_unsigned"]
    fn unsigned(from: Arguments) -> u32;
    #[link_name = "extension_word"]
    fn word(from: Arguments) -> u64;
    #[link_name = "extension_pointer"]
    fn pointer(from: Arguments) -> *mut c_void;
    #[link_name = "extension_context"]
    fn context(from: Arguments) -> DAT_CONTEXT;
}

pub fn entry() -> DAT_HANDLE_EXTENDEDOP_FUNC {
    extension_entry(dispatch)
}

/// What stands for a datagram peer, both as its address handle and as its connection's context. It is never 0.
pub fn token(peer: PeerId) -> u64 {
    peer.data().as_ffi()
}

fn peer(token: u64) -> PeerId {
    KeyData::from_ffi(token).into()
}

/// # Safety
/// `address` is null or points to a `DAT_IB_ADDR_HANDLE`.
unsafe fn peer_at(address: *mut c_void) -> Result<PeerId> {
    // SAFETY: `address` is null or points to an address handle, which is only read here.
    let address = unsafe { address.cast::<DAT_IB_ADDR_HANDLE>().as_ref() };
    address.map(|address| peer(address.ah.addr() as u64)).ok_or(Failure(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE))
}

unsafe extern "C" fn dispatch(raw: DAT_HANDLE, operation: DAT_EXTENDED_OP, next: Arguments) -> DAT_RETURN {
    // SAFETY: each arm reads what the operation's macro in dat_ib_extensions.h passes, in order and by type. The
    // pointers among that are valid as that header describes them.
    unsafe {
        match operation as DAT_IB_OP {
            DAT_IB_FETCH_AND_ADD_OP => boundary(|| atomic(raw, Atomic::FetchAdd(word(next)), next)),
            DAT_IB_CMP_AND_SWAP_OP => {
                boundary(|| atomic(raw, Atomic::CompareSwap { compare: word(next), swap: word(next) }, next))
            }
            DAT_IB_RDMA_WRITE_IMMED_OP => boundary(|| {
                let (count, triplets, cookie) = (int(next), pointer(next).cast(), context(next));
                let (to, immediate, flags) = (remote(pointer(next).cast())?, unsigned(next), unsigned(next));
                let endpoint = handle::get::<DatEp>(raw)?;
                let (ep, dto) = (endpoint.reliable()?, Dto { count, triplets, cookie, flags });
                dto.post(&endpoint, |from, work| ep.post_write_with_immediate(from, to, immediate, work))
            }),
            DAT_IB_UD_SEND_OP => boundary(|| {
                let (count, triplets, peer) = (int(next), pointer(next).cast(), peer_at(pointer(next))?);
                let dto = Dto { count, triplets, cookie: context(next), flags: unsigned(next) };
                let endpoint = handle::get::<DatEp>(raw)?;
                let ep = endpoint.datagram()?;
                dto.post(&endpoint, |from, work| ep.post_send(from, peer, work))
            }),
            DAT_IB_UD_CM_FREE_OP => boundary(|| {
                lock(&handle::get::<DatEp>(raw)?.remote).peers.remove(&peer(context(next).as_64));
                Ok(())
            }),
            DAT_IB_UD_AH_FREE_OP => boundary(|| {
                handle::get::<DatEp>(raw)?.datagram()?.forget(peer_at(pointer(next))?);
                Ok(())
            }),
            DAT_IB_QUERY_COUNTERS_OP => {
                boundary(|| counters::query(raw, int(next), pointer(next).cast(), int(next) != 0))
            }
            DAT_IB_PRINT_COUNTERS_OP => boundary(|| counters::print(raw, int(next), int(next) != 0)),
            // Those that there are always run.
            DAT_IB_START_COUNTERS_OP | DAT_IB_STOP_COUNTERS_OP => boundary(|| ia::DatIa::get(raw).map(drop)),
            DAT_IB_OPEN_QUERY_OP => open_query(raw, next),
            DAT_IB_CLOSE_QUERY_OP => ia::close(raw, DAT_CLOSE_ABRUPT_FLAG),
            _ => NOT_IMPLEMENTED.code(),
        }
    }
}

/// # Safety
/// What follows an atomic's operands is `next`.
unsafe fn atomic(raw: DAT_EP_HANDLE, atomic: Atomic, next: Arguments) -> Result {
    let endpoint = handle::get::<DatEp>(raw)?;
    let ep = endpoint.reliable()?;
    // SAFETY: both atomics' macros pass a local triplet, a cookie, a remote triplet and flags next.
    unsafe {
        let (triplets, cookie, at) = (pointer(next).cast(), context(next), remote(pointer(next).cast())?);
        Dto { count: 1, triplets, cookie, flags: unsigned(next) }.post(&endpoint, |segments, work| match *segments {
            [result] => ep.post_atomic(result, at, atomic, work),
            _ => Err(Error::InvalidParameter("an atomic's result takes 8 bytes".into())),
        })
    }
}

/// # Safety
/// libdat2 passes the IA's name in place of a handle, and `next` is what follows it.
unsafe fn open_query(name: DAT_HANDLE, next: Arguments) -> DAT_RETURN {
    // SAFETY: `name` is a string. A handle to fill follows it, and then the masks and places of `dat_ia_query`.
    boundary(|| unsafe {
        let out = Out::required(pointer(next).cast(), 2)?;
        let raw = ia::open_named(CStr::from_ptr(name.cast()), 0, std::ptr::null_mut())?.handle.raw();
        attributes::query(
            raw,
            std::ptr::null_mut(),
            word(next),
            pointer(next).cast(),
            word(next),
            pointer(next).cast(),
        );
        out.set(raw);
        Ok(())
    })
}
