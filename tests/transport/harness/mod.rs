//! What the tests share.

pub mod allocator;
mod footprint;
pub mod hosts;
pub mod isolate;
pub mod job;
pub mod log;
pub mod remote;
mod roles;
mod world;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use hawser_transport::{Address, Endpoint, Error, LinkKind, Manager, Peer, PeerFailure, Settings};

pub use footprint::Footprint;
pub use roles::{Role, tags};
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
            let path = concat!(module_path!(), "::", stringify!($link));
            crate::harness::isolate::run(path, || super::$body(test_on!(@kind $link)));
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
                crate::harness::hosts::run(concat!(module_path!(), "::hosts"), super::$body);
            }
        })+
    };
}

pub fn open(link: LinkKind) -> Endpoint {
    open_with(&[link])
}

/// On verbs, `HAWSER_CM` chooses the connection manager.
pub fn open_with(links: &[LinkKind]) -> Endpoint {
    Endpoint::with_settings(&settings().with_links(links)).unwrap()
}

pub fn settings() -> Settings {
    Settings::from_env().unwrap()
}

/// The number in the variable `name`, with which a run by hand can ask for more than CI's sample.
pub fn variable(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.trim().parse().expect(name))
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

/// Bytes that differ by seed and by position, so that a misplaced or stale piece shows.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Checks that `result` is a failure of `peer` whose message names the peer.
#[track_caller]
pub fn failure_of(peer: Peer, address: &Address, result: Result<impl Debug, Error>) -> Arc<PeerFailure> {
    let Err(Error::Peer(failure)) = result else { panic!("expected the peer to fail, got {result:?}") };
    assert_eq!(failure.peer, peer);
    assert!(failure.to_string().contains(&address.to_string()), "`{failure}` does not name {address}");
    failure
}

/// Has these system calls fail from now on, in every thread, as a container's filter does.
pub fn forbid(calls: &[libc::c_long]) {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let rules = calls.iter().map(|&call| (call, vec![])).collect();
    let (refusal, machine) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
