//! How the ranks of a job learn each other's addresses.

mod environment;
mod folder;
mod host;
mod pmi;
mod pmix;
mod roll;
mod seal;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use self::environment::Way;
use self::pmi::Pmi;
use self::seal::Seal;
use crate::raw::{Domain, EndpointId, Sink};
use crate::{Address, Error, MeetingPlace, Peer, Settings};

/// The id of a job's world group.
pub const WORLD: u64 = u64::MAX;

/// The error is the cause that [`Error::Join`] gives.
type Result<T, E = String> = std::result::Result<T, E>;

/// A process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Seat {
    rank: usize,
    size: usize,
}

/// How this process was started, and so how it meets the rest of its job.
pub struct Launch {
    means: Means,
    settings: Settings,
}

enum Means {
    Alone,
    Place(MeetingPlace, Seat),
    Pmi(Pmi),
    Pmix(Option<Seat>),
}

impl Launch {
    /// Reads `settings` and the launcher's variables. Call it before opening a domain, which could take the number of
    /// a launcher's descriptor that has been closed.
    pub fn find(settings: &Settings) -> Result<Self, Error> {
        let means = environment::choose(settings, |name| env::var(name).ok()).and_then(|way| match way {
            Way::Alone => Ok(Means::Alone),
            Way::Place(place, seat) => Ok(Means::Place(place, seat)),
            Way::Pmi(descriptor, seat) => claim_launcher().and_then(|()| Pmi::open(descriptor, seat)).map(Means::Pmi),
            Way::Pmix(seat) => claim_launcher().map(|()| Means::Pmix(seat)),
        });
        Ok(Self { means: means.map_err(Error::Join)?, settings: settings.clone() })
    }

    /// Waits for the other ranks, and inserts them all in `endpoint`. Gives this process's rank, and the peers by rank.
    pub fn join<S: Sink>(self, domain: &Domain<S>, endpoint: EndpointId) -> Result<(usize, Vec<Peer>), Error> {
        let own = domain.with(|access| access.address(endpoint))?;
        let addresses = self.exchange(&own).map_err(Error::Join)?;
        let rank = addresses.iter().position(|address| *address == own);
        let rank = rank.ok_or_else(|| Error::Join("another process has taken this one's rank".into()))?;
        let insert = |address| domain.with(|access| access.insert(endpoint, address));
        let peers = addresses.iter().map(insert).collect::<Result<_, _>>()?;
        domain.wire_up(endpoint, &addresses)?;
        tracing::info!("joined as rank {rank} of {}", addresses.len());
        Ok((rank, peers))
    }

    fn exchange(self, own: &Address) -> Result<Vec<Address>> {
        let Self { means, settings } = self;
        let (deadline, own) = (Deadline::after(settings.join_timeout), own.clone());
        match means {
            Means::Alone => Ok(vec![own]),
            Means::Pmi(pmi) => abandon_at(deadline, "PMI", move || pmi.exchange(&own)),
            Means::Pmix(seat) => abandon_at(deadline, "PMIx", move || pmix::exchange(seat, &own)),
            Means::Place(place, seat) => {
                let meeting = Meeting { seat, own, seal: Seal::new(settings.key), deadline };
                let addresses = match &place {
                    MeetingPlace::Folder(path) => folder::meet(path, &meeting),
                    MeetingPlace::Host(name, port) => host::meet(name, *port, &settings, &meeting),
                    _ => Err("this kind of place is unknown".into()),
                };
                addresses.map_err(|cause| format!("rank {} of {}, meeting at {place}: {cause}", seat.rank, seat.size))
            }
        }
    }
}

/// What a rank brings to a meeting place.
struct Meeting {
    seat: Seat,
    own: Address,
    seal: Seal,
    deadline: Deadline,
}

/// It shows as the time that was allowed.
#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    fn left(self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }

    /// Sleeps before another look, for longer as the wait goes on. False if the time is up.
    fn pause(self) -> bool {
        let pause = (self.start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250));
        let left = self.left();
        thread::sleep(pause.min(left));
        !left.is_zero()
    }
}

impl fmt::Display for Deadline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "within {:?} (HAWSER_JOIN_TIMEOUT)", self.allowed)
    }
}

/// A launcher hangs up on a process that has said goodbye.
fn claim_launcher() -> Result<()> {
    static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
    if IS_CLAIMED.swap(true, Relaxed) {
        Err("a process can join through its launcher only once".into())
    } else {
        Ok(())
    }
}

/// Any call to a launcher can block for ever, so `exchange` gets a thread that can be left behind.
fn abandon_at(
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

/// The key under which a launcher keeps a rank's address.
fn key_of(rank: usize) -> String {
    format!("hawser-{rank}")
}

/// Reads the value that a launcher gives for [`key_of`].
fn address_in(rank: usize, text: &[u8]) -> Result<Address> {
    let bytes = hex::decode(text).map_err(|_| format!("the launcher garbled the address of rank {rank}"))?;
    Address::from_bytes(&bytes).map_err(|cause| format!("rank {rank}: {cause}"))
}
