//! How the ranks of a job learn each other's addresses.
//!
//! They go through their launcher's PMIx or PMI, or meet in a shared folder or at rank 0's `host:port`.
//! [`Job`](crate::Job) does this for the safe API. A binding calls [`Launch::find`], opens its endpoint, and calls
//! [`Launch::exchange`].

#![deny(unsafe_code)]

mod board;
mod cipher;
mod deadline;
mod environment;
mod folder;
mod host;
mod meeting;
#[allow(unsafe_code)]
mod pmi;
#[allow(unsafe_code)]
mod pmix;
mod store;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, thread};

pub use self::board::{Board, pmi_board, pmix_board};
use self::cipher::Cipher;
use self::deadline::Deadline;
use self::environment::Method;
pub use self::host::Messenger;
use self::meeting::Meeting;
use self::pmi::Pmi;
use self::pmix::Pmix;
use crate::settings::{MeetingPlace, Settings};
use crate::types::Address;
use crate::types::Error;

/// The id of a job's world group.
pub const WORLD: u64 = u64::MAX;

/// The error is the cause that [`Error::Join`] gives.
type Result<T, E = String> = std::result::Result<T, E>;

/// A process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Position {
    rank: usize,
    size: usize,
}

/// The ranks of a job.
#[derive(Debug)]
pub struct Members {
    /// This process's index in `addresses`.
    pub rank: usize,
    /// The address of every rank.
    pub addresses: Vec<Address>,
}

/// How this process was started, and so how it meets the rest of its job.
pub struct Launch {
    exchange: Exchange,
    settings: Settings,
}

/// A [`Method`] that is ready to use.
enum Exchange {
    Alone,
    Place(MeetingPlace, Position),
    Pmi(Pmi),
    Pmix(Option<Position>),
}

impl Launch {
    /// Reads `settings` and the launcher's variables. Call it before opening a domain, which could take the number of
    /// a launcher's descriptor that has been closed.
    pub fn find(settings: &Settings) -> Result<Self, Error> {
        let exchange = environment::choose(settings, |name| env::var(name).ok()).and_then(|method| match method {
            Method::Alone => Ok(Exchange::Alone),
            Method::Place(place, position) => Ok(Exchange::Place(place, position)),
            Method::Pmi(descriptor, position) => {
                claim_launcher().and_then(|()| Pmi::open(descriptor, position)).map(Exchange::Pmi)
            }
            Method::Pmix(position) => claim_launcher().map(|()| Exchange::Pmix(position)),
        });
        Ok(Self { exchange: exchange.map_err(Error::Join)?, settings: settings.clone() })
    }

    /// Gives `own` to the other ranks and waits for their addresses. A meeting at `host:port` opens an `M` of its own.
    pub fn exchange<M: Messenger>(self, own: &Address) -> Result<Members, Error> {
        let addresses = self.addresses::<M>(own).map_err(Error::Join)?;
        let rank = addresses.iter().position(|address| address == own);
        let rank = rank.ok_or_else(|| Error::Join("another process has taken this one's rank".into()))?;
        tracing::info!("joined as rank {rank} of {}", addresses.len());
        Ok(Members { rank, addresses })
    }

    fn addresses<M: Messenger>(self, own: &Address) -> Result<Vec<Address>> {
        let Self { exchange, settings } = self;
        let deadline = Deadline::after(settings.join_timeout);
        let own = own.clone();
        match exchange {
            Exchange::Alone => Ok(vec![own]),
            Exchange::Pmi(pmi) => with_deadline(deadline, "PMI", move || store::exchange(pmi.init()?, &own)),
            Exchange::Pmix(position) => {
                with_deadline(deadline, "PMIx", move || store::exchange(Pmix::init(position)?, &own))
            }
            Exchange::Place(place, position) => {
                let meeting = Meeting { position, own, cipher: Cipher::new(settings.key), deadline };
                let addresses = match &place {
                    MeetingPlace::Folder(path) => folder::meet(path, &meeting),
                    MeetingPlace::Host(name, port) => host::meet::<M>(name, *port, &settings, &meeting),
                };
                addresses.map_err(|cause| {
                    format!("rank {} of {}, meeting at {place}: {cause}", position.rank, position.size)
                })
            }
        }
    }
}

/// A launcher serves each process once: after PMI's or PMIx's finalize it closes the connection.
fn claim_launcher() -> Result<()> {
    static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
    if IS_CLAIMED.swap(true, Relaxed) {
        Err("a process can join through its launcher only once".into())
    } else {
        Ok(())
    }
}

/// Any call to a launcher can block for ever, so `exchange` gets a thread that can be left behind.
fn with_deadline(
    deadline: Deadline,
    protocol: &str,
    exchange: impl FnOnce() -> Result<Vec<Address>> + Send + 'static,
) -> Result<Vec<Address>> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("hawser-join".into()).spawn(move || drop(sender.send(exchange())));
    let thread = thread.map_err(|cause| format!("cannot start a thread: {cause}"))?;
    let outcome = receiver.recv_timeout(deadline.left()).map_err(|cause| match cause {
        RecvTimeoutError::Timeout => {
            format!("not every rank came to the launcher's {protocol} barrier {deadline}; they must all join")
        }
        RecvTimeoutError::Disconnected => "a bug in Hawser, which standard error describes".into(),
    })?;
    // It has given its result, so it did not panic.
    let _ = thread.join();
    outcome
}
