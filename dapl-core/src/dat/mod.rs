//! The DAT objects, as a safe API over the engine.
//!
//! Each public object is a handle: it holds its parents alive and names a record in the [`provider`], which is the
//! engine's handler. The provider holds no handle, so nothing dropped under the engine's lock needs that lock.

mod builder;
mod cno;
mod counters;
mod cr;
mod datagram;
mod ep;
mod evd;
mod event;
mod ia;
#[allow(unsafe_code)]
mod lmr;
mod provider;
mod psp;
mod pz;
mod socket_address;
mod srq;
mod work;

pub use builder::EpBuilder;
pub use cno::Cno;
pub use counters::{EpCounters, EvdCounters, Outstanding, Tally};
pub use cr::Cr;
pub use datagram::{DatagramEp, PeerInfo};
pub use ep::Ep;
pub use evd::{Evd, Waited};
pub use event::{Completion, EvdId, Event, Operation};
pub use ia::Ia;
pub use lmr::{Lmr, Segment};
pub use psp::{Psp, Rsp};
pub use pz::Pz;
pub use srq::Srq;
pub use work::Work;

const _: () = {
    const fn is_shared_between_threads<T: Send + Sync>() {}
    is_shared_between_threads::<(Ia, Pz, Lmr, Ep, Srq, Evd, Cno, Psp, Rsp, Event)>();
};
