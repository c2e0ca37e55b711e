//! librdmacm's event channel and ids. The queue pairs are the device's own, so an id only carries the handshake.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr, slice};

use rdma_mummy_sys::rdma_cm_event_type::*;
use rdma_mummy_sys::*;
use socket2::{SockAddr, SockAddrStorage};

use super::object::{LibraryFile, Object, Parent, check};
use super::pairs::state;
use super::rc_qp::Path;
use super::{Device, Port, RcQp};
use crate::os::fork::CloseOnFork;
use crate::settings::Tuning;
use crate::types::{Error, ReadLimits};

const OPTION_LEVEL_ID: c_int = 0;
const OPTION_TYPE_OF_SERVICE: c_int = 0;

pub(crate) struct Channel {
    /// First, so that it is forgotten before it is closed.
    file: CloseOnFork<LibraryFile>,
    channel: Arc<Object<rdma_event_channel>>,
    /// The port's IP address, which ties every id to the port.
    ip: IpAddr,
    traffic_class: u8,
    tuning: Tuning,
    ack_retries: u8,
}

/// Dropping it rejects or disconnects as its state demands, waits for no peer, and discards its unread events.
pub(crate) struct Id {
    id: Object<rdma_cm_id>,
    tuning: Tuning,
    ack_retries: u8,
}

/// What `rdma_get_cm_event` reports. Private data comes padded with zeros, and read limits are from this side's view.
pub(crate) enum CmEvent {
    /// A request came to the tagged listener, and has an id of its own.
    Request {
        id: Id,
        qp_number: u32,
        private_data: Vec<u8>,
        reads: ReadLimits,
    },
    AddressResolved,
    RouteResolved,
    /// No address or route was found, and another try may find one.
    Unresolved(String),
    Accepted {
        private_data: Vec<u8>,
        reads: ReadLimits,
    },
    /// `reason` is InfiniBand's code.
    Rejected {
        reason: i32,
        private_data: Vec<u8>,
    },
    Established,
    Disconnected,
    /// The kernel repeated a request or an accept until it gave up.
    Unreachable,
    Failed(String),
}

impl Channel {
    /// Its ids will use the first of `ips` that belongs to the device's port.
    pub fn open(Device { port, .. }: &Device, mut ips: Vec<IpAddr>) -> Result<Self, Error> {
        unsafe extern "C" fn destroy(channel: *mut rdma_event_channel) -> c_int {
            // SAFETY: the object calls this once, after its ids are gone.
            unsafe { rdma_destroy_event_channel(channel) };
            0
        }
        let action = "open librdmacm, which HAWSER_CM=cma needs along with the kernel's rdma_ucm module";
        // SAFETY: the channel is new, and this is its destructor.
        let channel = Arc::new(unsafe { Object::new(action, rdma_create_event_channel(), destroy, &[])? });
        // SAFETY: the descriptor is the channel's.
        let file = unsafe { LibraryFile::adopt(channel.field(|channel| channel.fd), channel.clone())? };
        let mut channel = Self {
            file,
            channel,
            ip: Ipv4Addr::UNSPECIFIED.into(),
            traffic_class: port.traffic_class,
            tuning: port.tuning,
            ack_retries: port.retries.count,
        };
        // On RoCE the chosen GID is one of the addresses.
        ips.sort_by_key(|ip| *ip != port.info.ip());
        for ip in ips {
            channel.ip = ip;
            if channel.bind(0).is_ok_and(|id| id.is_on(port)) {
                return Ok(channel);
            }
        }
        Err(Error::InvalidParameter(format!(
            "HAWSER_CM=cma needs an IP address on {}: give its network interface one (on InfiniBand, through \
             IPoIB), check HAWSER_INTERFACE and HAWSER_DEVICE, or use another manager",
            port.id
        )))
    }

    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// A new id at `qualifier`, or at a free one if that is 0.
    pub fn bind(&self, qualifier: u16) -> io::Result<Id> {
        let (mut raw, mut class) = (ptr::null_mut(), self.traffic_class);
        let address = SockAddr::from(SocketAddr::new(self.ip, qualifier));
        // SAFETY: the channel is alive, the id is new, the option's value is one byte, and the address is only read.
        unsafe {
            check(rdma_create_id(self.channel.raw(), &mut raw, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP))?;
            let id = self.own(raw).map_err(io::Error::other)?;
            if class != 0 {
                check(rdma_set_option(raw, OPTION_LEVEL_ID, OPTION_TYPE_OF_SERVICE, (&raw mut class).cast(), 1))?;
            }
            check(rdma_bind_addr(raw, address.as_ptr() as _))?;
            Ok(id)
        }
    }

    /// # Safety
    /// `raw` is an id of this channel that nothing else owns.
    unsafe fn own(&self, raw: *mut rdma_cm_id) -> Result<Id, Error> {
        let channel: Parent = self.channel.clone();
        // SAFETY: the id has no other owner, as required, and holds its channel as a parent.
        unsafe {
            Object::new("create an id", raw, rdma_destroy_id, &[channel]).map(|id| Id {
                id,
                tuning: self.tuning,
                ack_retries: self.ack_retries,
            })
        }
    }

    /// The next event, and its id's tag. The event is acknowledged already, since destroying an id waits for that.
    pub fn next(&self) -> Option<(u64, CmEvent)> {
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is alive. The event and its id are valid until the event is acknowledged.
            let (tag, event) = unsafe {
                check(rdma_get_cm_event(self.channel.raw(), &mut raw)).ok()?;
                // A request's id starts with its listener's tag.
                let found = ((*(*raw).id).context.addr() as u64, self.parse(&*raw));
                rdma_ack_cm_event(raw);
                found
            };
            if let Some(event) = event {
                return Some((tag, event));
            }
        }
    }

    /// # Safety
    /// The event is this channel's, is not yet acknowledged, and is parsed only once.
    unsafe fn parse(&self, event: &rdma_cm_event) -> Option<CmEvent> {
        // SAFETY: every id here is for a reliable connection, so the union holds `conn`.
        let conn = unsafe { event.param.conn };
        let private_data = match conn.private_data_len {
            0 => Vec::new(),
            // SAFETY: librdmacm keeps so many bytes there until the event is acknowledged.
            len => unsafe { slice::from_raw_parts(conn.private_data.cast(), len.into()) }.to_vec(),
        };
        let reads = ReadLimits { incoming: conn.responder_resources, outgoing: conn.initiator_depth };
        let error = || io::Error::from_raw_os_error(event.status.saturating_abs());
        Some(match event.event {
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: librdmacm makes a new id for each request, and leaves it to whoever takes the event.
                let id = unsafe { self.own(event.id) }.ok()?;
                CmEvent::Request { id, qp_number: conn.qp_num, private_data, reads }
            }
            RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            RDMA_CM_EVENT_ADDR_ERROR => {
                CmEvent::Unresolved(format!("no RDMA port answers at that address: {}", error()))
            }
            RDMA_CM_EVENT_ROUTE_ERROR => CmEvent::Unresolved(format!("no path to it was found: {}", error())),
            RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Accepted { private_data, reads },
            RDMA_CM_EVENT_REJECTED => CmEvent::Rejected { reason: event.status, private_data },
            RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established,
            RDMA_CM_EVENT_DISCONNECTED => CmEvent::Disconnected,
            RDMA_CM_EVENT_UNREACHABLE => CmEvent::Unreachable,
            RDMA_CM_EVENT_CONNECT_ERROR => CmEvent::Failed(format!("librdmacm cannot connect: {}", error())),
            RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Failed("the RDMA device was removed".into()),
            _ => return None,
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Id {
    /// Its events come with `tag` from now on.
    pub fn set_tag(&mut self, tag: u64) {
        // SAFETY: `self` owns the id, and librdmacm leaves `context` to its user.
        unsafe { (*self.id.raw()).context = ptr::without_provenance_mut(tag as usize) };
    }

    pub fn local(&self) -> SocketAddr {
        // SAFETY: `src_storage` spans the whole union, and any bytes are a `sockaddr_storage`.
        self.id.field(|id| socket_address(unsafe { id.route.addr.src_addr_union.src_storage }))
    }

    pub fn remote(&self) -> SocketAddr {
        // SAFETY: `dst_storage` spans the whole union, and any bytes are a `sockaddr_storage`.
        self.id.field(|id| socket_address(unsafe { id.route.addr.dst_addr_union.dst_storage }))
    }

    fn is_on(&self, port: &Port) -> bool {
        // SAFETY: a bound id's context is null, or is open for as long as the id lives.
        let name = |id: &rdma_cm_id| unsafe { Some(CStr::from_ptr((*id.verbs.as_ref()?.device).name.as_ptr())) };
        self.id.field(|id| {
            id.port_num == port.id.number && name(id).is_some_and(|name| name.to_bytes() == port.id.device.as_bytes())
        })
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: `self` owns the id. The kernel lowers the backlog to its own limit.
        check(unsafe { rdma_listen(self.id.raw(), c_int::MAX) })
    }

    pub fn resolve_address(&self, peer: SocketAddr) -> io::Result<()> {
        let peer = SockAddr::from(peer);
        // SAFETY: `self` owns the id, and `peer` is a whole socket address, which the call only reads.
        check(unsafe {
            rdma_resolve_addr(
                self.id.raw(),
                ptr::null_mut(),
                peer.as_ptr() as _,
                self.tuning.address_milliseconds.into(),
            )
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: `self` owns the id, and the other argument is a number.
        check(unsafe { rdma_resolve_route(self.id.raw(), self.tuning.route_milliseconds.into()) })
    }

    pub fn request(&self, qp: &RcQp, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: `self` owns the id, and the call copies the private data that the parameters point to.
        check(unsafe { rdma_connect(self.id.raw(), &mut self.parameters(qp, private_data)) })
    }

    pub fn accept(&self, qp: &RcQp, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: `self` owns the id, and the parameters point to `private_data`, which is only read during the call.
        check(unsafe { rdma_accept(self.id.raw(), &mut self.parameters(qp, private_data)) })
    }

    pub fn reject(&self, private_data: &[u8]) {
        // It fails only if the requester is gone.
        // SAFETY: `self` owns the id, and the length is no more than the slice's.
        unsafe { rdma_reject(self.id.raw(), private_data.as_ptr().cast(), private_data.len() as u8) };
    }

    /// Confirms the peer's accept.
    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: `self` owns the id. It has no queue pair of librdmacm's, as this call requires.
        check(unsafe { rdma_establish(self.id.raw()) })
    }

    /// The kernel repeats the request for as long as the id lives, and `Disconnected` follows.
    pub fn disconnect(&self) -> io::Result<()> {
        // SAFETY: `self` owns the id, which has no queue pair of librdmacm's for the call to touch.
        check(unsafe { rdma_disconnect(self.id.raw()) })
    }

    /// What the two kernels agreed, once the peer's request or accept is here. It fails if the peer has withdrawn.
    pub fn path(&self) -> io::Result<Path> {
        let query = |wanted| {
            let mut attributes = state(wanted);
            // SAFETY: `self` owns the id, and the call only fills the attributes and the mask.
            check(unsafe { rdma_init_qp_attr(self.id.raw(), &mut attributes, &mut 0) }).map(|()| attributes)
        };
        let (init, receiving) = (query(ibv_qp_state::IBV_QPS_INIT)?, query(ibv_qp_state::IBV_QPS_RTR)?);
        Ok(Path {
            address: receiving.ah_attr,
            mtu: receiving.path_mtu,
            pkey_index: init.pkey_index,
            peer_number: receiving.dest_qp_num,
            receive_psn: receiving.rq_psn,
            send_psn: query(ibv_qp_state::IBV_QPS_RTS)?.sq_psn,
        })
    }

    fn parameters(&self, qp: &RcQp, private_data: &[u8]) -> rdma_conn_param {
        let reads = qp.reads();
        rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data.len() as u8,
            responder_resources: reads.incoming,
            initiator_depth: reads.outgoing,
            flow_control: 0,
            retry_count: self.ack_retries,
            rnr_retry_count: self.tuning.rnr_retries,
            srq: 1,
            qp_num: qp.number(),
        }
    }
}

/// With its port in host order. An id that has no such address yet gives port 0.
fn socket_address(address: libc::sockaddr_storage) -> SocketAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: that is the storage's own type, and librdmacm filled it to suit its family.
    let address = unsafe {
        *storage.view_as() = address;
        SockAddr::new(storage, size_of::<libc::sockaddr_storage>() as _)
    };
    address.as_socket().unwrap_or(SocketAddr::from(([0; 4], 0)))
}
