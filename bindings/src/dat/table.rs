//! The table through which libdat2 calls. It checks no slot, so none is null.

use std::ffi::c_char;

use super::error::NOT_IMPLEMENTED;
use super::handle::{self, free};
use super::sys::*;
use super::{attributes, cno, connection, ep, evd, extension, ia, memory, service, srq, transfer};

/// A slot that can answer `DAT_NOT_IMPLEMENTED`.
trait Slot {
    const STUB: Self;
}

macro_rules! stubs {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Slot for Option<unsafe extern "C" fn($first $(, $rest)*) -> DAT_RETURN> {
            const STUB: Self = {
                extern "C" fn stub<$first, $($rest),*>(_: $first $(, _: $rest)*) -> DAT_RETURN {
                    NOT_IMPLEMENTED.code()
                }
                Some(stub)
            };
        }
        stubs!($($rest)*);
    };
}

stubs!(A B C D E F G H I);

pub fn new(device_name: *const c_char) -> DAT_PROVIDER {
    DAT_PROVIDER {
        device_name,
        extension: std::ptr::null_mut(),
        ia_open_func: Some(ia::open),
        ia_query_func: Some(attributes::query),
        ia_close_func: Some(ia::close),
        set_consumer_context_func: Some(handle::set_context),
        get_consumer_context_func: Some(handle::get_context),
        get_handle_type_func: Some(handle::get_type),
        cno_create_func: Some(cno::create),
        cno_modify_agent_func: Some(cno::modify_agent),
        cno_query_func: Some(cno::query),
        cno_free_func: Some(free::<cno::DatCno>),
        cno_wait_func: Some(cno::wait),
        cr_query_func: Some(connection::query),
        cr_accept_func: Some(connection::accept),
        cr_reject_func: Some(connection::reject),
        evd_create_func: Some(evd::create),
        evd_query_func: Some(evd::query),
        evd_modify_cno_func: Some(evd::modify_cno),
        evd_enable_func: Some(evd::set_enabled::<true>),
        evd_disable_func: Some(evd::set_enabled::<false>),
        evd_set_unwaitable_func: Some(evd::set_waitable::<false>),
        evd_clear_unwaitable_func: Some(evd::set_waitable::<true>),
        evd_wait_func: Some(evd::wait),
        evd_resize_func: Some(evd::resize),
        evd_post_se_func: Some(evd::post),
        evd_dequeue_func: Some(evd::dequeue),
        evd_free_func: Some(evd::free),
        ep_create_func: Some(ep::create),
        ep_create_with_srq_func: Some(ep::create_with_srq),
        ep_query_func: Some(ep::query),
        ep_modify_func: Some(ep::modify),
        ep_get_status_func: Some(ep::get_status),
        ep_free_func: Some(ep::free),
        ep_connect_func: Some(connection::connect),
        ep_dup_connect_func: Some(connection::dup_connect),
        ep_disconnect_func: Some(connection::disconnect),
        ep_reset_func: Some(connection::reset),
        ep_post_send_func: Some(transfer::send),
        ep_post_recv_func: Some(transfer::receive),
        ep_post_rdma_read_func: Some(transfer::read),
        ep_post_rdma_write_func: Some(transfer::write),
        lmr_create_func: Some(memory::create_lmr),
        lmr_query_func: Some(memory::query_lmr),
        lmr_free_func: Some(free::<memory::DatLmr>),
        lmr_sync_rdma_read_func: Some(memory::sync),
        lmr_sync_rdma_write_func: Some(memory::sync),
        psp_create_func: Some(service::create_public),
        psp_create_any_func: Some(service::create_any),
        psp_query_func: Some(service::query_public),
        psp_free_func: Some(free::<service::DatPsp>),
        rsp_create_func: Some(service::create_reserved),
        rsp_query_func: Some(service::query_reserved),
        rsp_free_func: Some(free::<service::DatRsp>),
        pz_create_func: Some(memory::create_pz),
        pz_query_func: Some(memory::query_pz),
        pz_free_func: Some(free::<memory::DatPz>),
        srq_create_func: Some(srq::create),
        srq_free_func: Some(free::<srq::DatSrq>),
        srq_post_recv_func: Some(srq::receive),
        srq_query_func: Some(srq::query),
        srq_resize_func: Some(srq::resize),
        handle_extendedop_func: extension::entry(),

        // uDAPL leaves these as stubs, or libdat2 has no way to call them.
        cr_handoff_func: Slot::STUB,
        rmr_create_func: Slot::STUB,
        rmr_create_for_ep_func: Slot::STUB,
        rmr_query_func: Slot::STUB,
        rmr_bind_func: Slot::STUB,
        rmr_free_func: Slot::STUB,
        ep_recv_query_func: Slot::STUB,
        ep_set_watermark_func: Slot::STUB,
        srq_set_lw_func: Slot::STUB,
        csp_create_func: Slot::STUB,
        csp_query_func: Slot::STUB,
        csp_free_func: Slot::STUB,
        ep_common_connect_func: Slot::STUB,
        ep_post_send_with_invalidate_func: Slot::STUB,
        ep_post_rdma_read_to_rmr_func: Slot::STUB,
        cno_fd_create_func: Slot::STUB,
        cno_trigger_func: Slot::STUB,
        ia_ha_related_func: Slot::STUB,
    }
}
