//! What the tests share.

pub mod allocator;
mod footprint;
pub mod host_segment;
pub mod hosts;
pub mod job;
pub mod log;
pub mod remote;
mod roles;
mod world;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;
use std::{env, panic, process};

use hawser_transport::{Address, Endpoint, Error, LinkKind, Manager, Peer, PeerFailure, Settings};

pub use footprint::Footprint;
pub use roles::{Role, tags};
pub use test_support::{forbid, payload, variable};
pub use world::World;

/// A length that every link sends eagerly.
pub const SHORT: usize = 24;
/// A length that every link sends by rendezvous.
pub const LONG: usize = 1 << 20;

/// Makes each `fn(LinkKind)` a test on each of the links, run in a process of its own.
macro_rules! test_on {
    ($links:tt: $($body:ident),+ $(,)?) => {
        $(test_on!(@one $links $body);)+
    };
    (@one [$($link:ident),+] $body:ident) => {
        mod $body {
            $(test_on!(@link $link $body);)+
        }
    };
    (@link verbs $body:ident) => {
        test_on!(@test #[ignore = "needs an RDMA device: run scripts/test-verbs"] verbs $body);
    };
    // For slow tests in which the connection manager plays no part.
    (@link verbs_scm $body:ident) => {
        test_on!(@test #[ignore = "needs an RDMA device: run scripts/test-verbs"] verbs_scm $body);
    };
    (@link $link:ident $body:ident) => { test_on!(@test $link $body); };
    (@test $(#[$mark:meta])? $link:ident $body:ident) => {
        #[test]
        $(#[$mark])?
        fn $link() {
            crate::harness::isolate(|| super::$body(test_on!(@kind $link)));
        }
    };
    (@kind verbs) => { hawser_transport::LinkKind::Verbs };
    (@kind verbs_scm) => { hawser_transport::LinkKind::Verbs };
    (@kind shm) => { hawser_transport::LinkKind::Shm };
    (@kind tcp) => { hawser_transport::LinkKind::Tcp };
    (@kind sim) => { hawser_transport::LinkKind::Sim };
}

/// Makes each `fn()` a test that runs in a process with a network of its own.
macro_rules! test_in_private_network {
    ($($body:ident),+ $(,)?) => {
        $(mod $body {
            #[test]
            fn hosts() {
                crate::harness::hosts::run(super::$body);
            }
        })+
    };
}

pub fn open(link: LinkKind) -> Endpoint {
    open_with(&[link])
}

/// On verbs, `HAWSER_CM` chooses the connection manager.
pub fn open_with(links: &[LinkKind]) -> Endpoint {
    let mut settings = settings().with_links(links);
    if let Some(device) = test_support::next_rdma_device() {
        settings = settings.with_rdma_device(&device);
    }
    Endpoint::with_settings(&settings).unwrap()
}

pub fn settings() -> Settings {
    let mut settings = Settings::from_env().unwrap();
    if settings.manager == Manager::Ucm {
        // A death shows only when the card's retries run out.
        settings.host_timeout = Duration::from_secs(6);
    }
    settings
}

/// The settings of a user who has named no RDMA device.
pub fn unchosen_settings() -> Settings {
    dapl_core::Settings::from_lookup(&|name| env::var_os(name).filter(|_| name != "HAWSER_DEVICE")).unwrap().into()
}

/// Runs a test in a process of its own, where a panic on any thread fails it, the transport's helper included.
pub fn isolate(body: impl FnOnce()) {
    test_support::in_own_process(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            process::exit(1);
        }));
        log::record();
        remote::serve_if_asked();
        body();
    });
}

/// How soon a death is noticed. Under `ucm` no kernel tells of it: a probe must fail, or a request's retries run out.
pub fn promptly() -> Duration {
    Duration::from_secs(if settings().manager == Manager::Ucm { 15 } else { 1 })
}

pub fn is_verbs(link: LinkKind) -> bool {
    !matches!(link, LinkKind::Shm | LinkKind::Tcp | LinkKind::Sim)
}

/// How often to repeat something. A verbs device may be an emulated one, which is a hundred times slower.
pub fn scaled(link: LinkKind, count: usize) -> usize {
    if is_verbs(link) { count.div_ceil(8) } else { count }
}

/// `other`, as `endpoint` names it.
pub fn peer(endpoint: &Endpoint, other: &Endpoint) -> Peer {
    endpoint.insert(other.address()).unwrap()
}

/// Checks that `result` is a failure of `peer` whose message names the peer.
#[track_caller]
pub fn failure_of(peer: Peer, address: &Address, result: Result<impl Debug, Error>) -> Arc<PeerFailure> {
    let Err(Error::Peer(failure)) = result else { panic!("expected the peer to fail, got {result:?}") };
    assert_eq!(failure.peer, peer);
    assert!(failure.to_string().contains(&address.to_string()), "`{failure}` does not name {address}");
    failure
}
