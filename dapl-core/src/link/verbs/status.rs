//! Work-completion statuses, in DAT's terms.

use std::ffi::CStr;

use rdma_mummy_sys::ibv_wc_status::*;
use rdma_mummy_sys::{ibv_wc, ibv_wc_status_str};

use crate::link::End;
use crate::types::DtoError;

pub(crate) fn dto_error(status: Type) -> DtoError {
    match status {
        IBV_WC_LOC_LEN_ERR => DtoError::LocalLength,
        IBV_WC_LOC_QP_OP_ERR => DtoError::LocalEp,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR | IBV_WC_LOC_RDD_VIOL_ERR | IBV_WC_MW_BIND_ERR => {
            DtoError::LocalProtection
        }
        IBV_WC_BAD_RESP_ERR => DtoError::BadResponse,
        IBV_WC_REM_ACCESS_ERR => DtoError::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR | IBV_WC_REM_INV_RD_REQ_ERR | IBV_WC_REM_ABORT_ERR => {
            DtoError::RemoteResponder
        }
        IBV_WC_RNR_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => DtoError::ReceiverNotReady,
        IBV_WC_RETRY_EXC_ERR | IBV_WC_FATAL_ERR | IBV_WC_GENERAL_ERR => DtoError::Transport,
        IBV_WC_LOC_EEC_OP_ERR | IBV_WC_INV_EECN_ERR | IBV_WC_INV_EEC_STATE_ERR => DtoError::Transport,
        _ => DtoError::Flushed,
    }
}

/// The end that a failed completion brings. A flush that comes first means that the queue pair failed by itself.
#[cold]
pub(super) fn failure(completion: &ibv_wc) -> End {
    if completion.status == IBV_WC_RETRY_EXC_ERR {
        return End::timed_out(describe(completion));
    }
    let status = Some(dto_error(completion.status)).filter(|status| *status != DtoError::Flushed);
    End::remote(status.unwrap_or(DtoError::Transport), describe(completion))
}

pub(super) fn describe(completion: &ibv_wc) -> String {
    // SAFETY: the call returns a static string for any status.
    let text = unsafe { CStr::from_ptr(ibv_wc_status_str(completion.status)) }.to_string_lossy();
    format!("{text}, vendor code {:#x}", completion.vendor_err)
}

#[test]
fn only_a_flush_or_an_unknown_status_counts_as_flushed() {
    let flushed: Vec<_> = (1..=IBV_WC_GENERAL_ERR).filter(|status| dto_error(*status) == DtoError::Flushed).collect();
    assert_eq!(flushed, [IBV_WC_WR_FLUSH_ERR]);
    assert_eq!(dto_error(1000), DtoError::Flushed);
    assert_eq!(dto_error(IBV_WC_RETRY_EXC_ERR), DtoError::Transport);
}
