//! Stands in for the verbs link in a build without it, so that no other code has to test for the feature.
//!
//! The types have no values. Opening a device fails, and the compiler knows that nothing else here can be called.

use std::net::IpAddr;
use std::sync::Arc;

use super::qp::Request;
use super::{DatagramQp, End, Frame, FrameSink, Grant, Progress, RdmaDevice, Resources, UsablePort};
use crate::os::Net;
use crate::settings::Settings;
use crate::types::buffer::Span;
use crate::types::{
    Buffer, DeviceEvent, DtoError, EpId, Error, PortInfo, Position, Privileges, QpInfo, ReadLimits, UdAddress,
    WriteFate,
};

/// Declares methods that take a value of a type that has none.
macro_rules! unreachable_methods {
    ($($visibility:vis fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $($visibility fn $name(&self, $(_: $argument),*) $(-> $result)? { match *self {} })*
    };
}

fn unavailable<T>() -> Result<T, Error> {
    Err(Error::LinkUnavailable("this build of Hawser lacks the verbs feature".into()))
}

pub(crate) fn has_cards() -> bool {
    false
}

pub(crate) fn usable_ports(_: &Settings) -> Result<(Vec<UsablePort>, String), Error> {
    unavailable()
}

pub(crate) fn list_devices(_: &Settings) -> Vec<RdmaDevice> {
    Vec::new()
}

pub(crate) fn probe_outcome(_: &Completion) -> Option<Result<(), String>> {
    None
}

pub(crate) enum Device {}
pub(crate) enum Registration {}
pub(crate) enum RcQp {}
pub(crate) enum VerbsPipe {}
pub(crate) enum UdEndpoint {}
pub(crate) enum CmQp {}

pub(crate) struct Completion {
    pub qp_num: u32,
}

#[derive(Clone)]
pub(crate) struct Destination {
    pub address: UdAddress,
    pub max_len: usize,
}

impl Device {
    pub fn open(_: &UsablePort, _: &Settings, _: usize) -> Result<Self, Error> {
        unavailable()
    }

    pub unsafe fn register(&self, _: u32, _: *mut u8, _: usize, _: Privileges) -> Result<Arc<Registration>, Error> {
        match *self {}
    }

    pub unsafe fn grant_region(&self, _: u32, _: (*mut u8, usize), _: Privileges) -> Option<u32> {
        match *self {}
    }

    unreachable_methods! {
        pub fn describe() -> String;
        pub fn port_info() -> PortInfo;
        pub fn mtu() -> usize;
        pub fn check_port() -> Result<(), Error>;
        pub fn watch(&mut Net) -> Result<(), Error>;
        pub fn create_qp(EpId, u32, ReadLimits) -> Result<RcQp, Error>;
        pub fn reserve_qps(usize) -> Result<(), Error>;
        pub fn prepare_qp(EpId, u32, ReadLimits) -> Result<(), Error>;
        pub fn discard_prepared(EpId);
        pub fn revoke_region(u32, *mut u8);
        pub fn deregistered(u32, *mut u8);
        pub fn is_in_use() -> bool;
        pub fn owner(u32) -> Option<EpId>;
        pub fn poll() -> bool;
        pub fn next_completion() -> Option<Completion>;
        pub fn recycle(&Completion);
        pub fn hold(Completion);
        pub fn release_held();
        pub fn arm() -> bool;
        pub fn relieve_stuck_senders();
        pub fn acknowledge_completions();
        pub fn read_descriptors();
        pub fn has_events() -> bool;
        pub fn handle_events(&mut Net) -> (Vec<(EpId, End)>, Vec<DeviceEvent>);
    }
}

impl Registration {
    unreachable_methods! {
        pub fn remote_key() -> u32;
    }
}

impl RcQp {
    unreachable_methods! {
        pub fn device() -> usize;
        pub fn number() -> u32;
        pub fn info(&Device) -> QpInfo;
        pub fn connect(&mut Device, &QpInfo) -> Result<(), Error>;
        pub fn probe(&mut Device) -> Result<(), Error>;
    }
}

impl VerbsPipe {
    pub fn new(qp: RcQp) -> Self {
        match qp {}
    }

    unreachable_methods! {
        pub fn device() -> usize;
        pub fn describe_path(&Device) -> String;
        pub fn peer_gid() -> IpAddr;
        pub fn check_silence(&mut Device) -> bool;
        pub fn reports_position(&mut Device) -> bool;
        pub fn stop_receiving() -> Option<Position>;
        pub fn fates(&Device) -> Vec<WriteFate>;
        pub fn qp_number() -> u32;
        pub fn read_limits() -> ReadLimits;
        pub fn is_unsettled() -> bool;
        pub fn grant(&mut Device, u32, &Buffer) -> Option<Grant>;
        pub fn try_post_short(&mut Device, &Request, &Buffer) -> bool;
        pub fn offload(&mut Device, &Request, &Buffer) -> bool;
        pub fn write(&mut Device, &Frame, &Buffer, &mut Progress) -> bool;
        pub fn begin_batch();
        pub fn end_batch(&mut Device);
        pub fn probe(&mut Device);
        pub fn check() -> Result<(), End>;
        pub fn complete(&mut Device, &Completion, &mut impl FrameSink) -> Result<(), End>;
        pub fn close(&mut Device);
    }
}

impl UdEndpoint {
    pub fn open(device: &mut Device, _: EpId, _: u32) -> Result<Self, Error> {
        match *device {}
    }

    unreachable_methods! {
        pub fn info() -> QpInfo;
        pub fn resolve(&Device, &QpInfo) -> Result<Destination, Error>;
        pub fn send(Destination, Buffer, u64, impl FnMut(u64, Result<(), DtoError>));
        pub fn complete(&mut Device, &Completion, impl FnOnce(Span<'_>), impl FnMut(u64, Result<(), DtoError>)) -> Result<(), End>;
        pub fn close(&mut Device) -> Vec<u64>;
    }
}

impl CmQp {
    pub fn open(_: &mut Resources) -> Result<Self, Error> {
        unavailable()
    }
}

impl DatagramQp for CmQp {
    unreachable_methods! {
        fn address() -> UdAddress;
        fn max_len() -> usize;
    }

    fn send(&mut self, _: &mut Resources, _: &UdAddress, _: Vec<u8>) -> Result<(), Error> {
        match *self {}
    }

    fn receive(&mut self, _: impl FnMut(&[u8])) {}
}
