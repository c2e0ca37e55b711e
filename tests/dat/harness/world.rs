//! The network that a test runs on.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::rc::{Rc, Weak};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use dapl_core::sim::{Faults, Network};
use dapl_core::{Evd, Event, Ia, IaAddress, LinkKind, MAX_PRIVATE_DATA, Manager, Psp, Settings, Target};

/// How long anything may take before it counts as hung.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Shm,
    Tcp4,
    Tcp6,
    Sim,
    #[cfg(feature = "verbs")]
    Verbs,
}

impl Link {
    pub fn kind(self) -> LinkKind {
        match self {
            Self::Shm => LinkKind::Shm,
            Self::Tcp4 | Self::Tcp6 => LinkKind::Tcp,
            Self::Sim => LinkKind::Sim,
            #[cfg(feature = "verbs")]
            Self::Verbs => LinkKind::Verbs,
        }
    }

    pub fn loopback(self) -> Option<IpAddr> {
        match self {
            Self::Tcp4 => Some(Ipv4Addr::LOCALHOST.into()),
            Self::Tcp6 => Some(Ipv6Addr::LOCALHOST.into()),
            _ => None,
        }
    }
}

pub struct World {
    pub link: Link,
    /// The test's name.
    pub name: &'static str,
    pub network: Option<Network>,
    adapters: RefCell<Vec<Weak<Ia>>>,
}

impl World {
    /// Runs `body` under a deadline: once on a real link, and for a few seeds on the simulated one.
    pub fn run(link: Link, path: &'static str, body: fn(&World)) {
        if link.loopback().is_some_and(|ip| TcpListener::bind((ip, 0)).is_err()) {
            return test_support::skip(&format!("this host has no {link:?} loopback"));
        }
        let name = path.split_once("::").unwrap().1;
        let (alive, ended) = mpsc::channel::<()>();
        let run = move || {
            let _alive = alive;
            let world = |network| Self { link, name, network, adapters: RefCell::default() };
            if link != Link::Sim {
                return body(&world(None));
            }
            let faults = Faults { max_delay: Duration::from_micros(200), short_writes: true, ..Faults::default() };
            for seed in 0..3 {
                println!("seed {seed}");
                body(&world(Some(Network::new(seed, faults))));
            }
        };
        // The name of its thread tells which test to run again.
        let runner = thread::Builder::new().name(name.into()).spawn(run).unwrap();
        assert_eq!(ended.recv_timeout(3 * PATIENCE), Err(RecvTimeoutError::Disconnected), "the test hangs");
        runner.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
    }

    /// Whether a card carries the transfers, which acknowledges and refuses them without its process.
    pub fn has_card(&self) -> bool {
        !matches!(self.link, Link::Shm | Link::Tcp4 | Link::Tcp6 | Link::Sim)
    }

    /// The length of a long transfer. The card may be an emulated one.
    pub fn bulk(&self, len: usize) -> usize {
        if self.has_card() { len / 8 } else { len }
    }

    /// The most private data in a request, an accept and a reject, where the service point has a secret.
    pub fn private_data_limits(&self) -> [usize; 3] {
        if self.settings().manager == Manager::Cma { [32, 172, 124] } else { [MAX_PRIVATE_DATA; 3] }
    }

    pub fn settings(&self) -> Settings {
        let mut settings = if self.has_card() { Settings::from_env().unwrap() } else { Settings::default() };
        let named = Manager::ALL.iter().find(|manager| self.name.ends_with(&format!("verbs_{manager}")));
        settings.manager = named.copied().unwrap_or(settings.manager);
        if settings.manager == Manager::Ucm {
            // A death shows only when the card's retries run out.
            settings.host_timeout = Duration::from_secs(6);
        }
        settings.with_links(&[self.link.kind()])
    }

    pub fn open(&self) -> Rc<Ia> {
        let ia = match &self.network {
            Some(network) => Ia::simulated(network),
            None => match test_support::next_rdma_device().filter(|_| self.has_card()) {
                Some(device) => Ia::open(&self.settings().with_rdma_device(&device)),
                None => Ia::open(&self.settings()),
            },
        };
        let ia = Rc::new(ia.unwrap());
        self.adapters.borrow_mut().push(Rc::downgrade(&ia));
        ia
    }

    /// The way to `psp` over this world's link.
    pub fn target(&self, psp: &Psp) -> Target {
        let mut target = psp.target().clone();
        if let Some(ip) = self.link.loopback() {
            target.address = IaAddress::from_ip(ip);
        }
        target
    }

    /// Lets the world run until `ready` gives something.
    #[track_caller]
    pub fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(value) = ready() {
                return value;
            }
            assert!(Instant::now() < deadline, "it never happened");
            match self.network {
                Some(_) if self.step() => {}
                // `ready` may have made the last pass itself.
                Some(_) => return ready().expect("nothing more can happen"),
                None => thread::yield_now(),
            }
        }
    }

    #[track_caller]
    pub fn next(&self, evd: &Evd) -> Event {
        match self.network {
            Some(_) => self.until(|| evd.dequeue().unwrap()),
            None => evd.wait(1, Some(PATIENCE)).unwrap().event.expect("no event came"),
        }
    }

    /// Waits until `evd` holds `count` events, and takes none. It must have room for one more.
    #[track_caller]
    pub fn until_queued(&self, evd: &Evd, count: usize) {
        self.until(|| (evd.wait(count + 1, Some(Duration::ZERO)).unwrap().nmore == count).then_some(()));
    }

    /// Runs until no IA has anything to do. Loopback delivers within the sending call, so then nothing is on its way.
    pub fn settle(&self) {
        while self.step() {}
    }

    /// One pass over every IA or, if they are idle, one tick of the simulated network. False if nothing happened.
    pub fn step(&self) -> bool {
        let busy = self.adapters.borrow().iter().filter_map(Weak::upgrade).filter(|ia| ia.progress()).count();
        busy > 0 || self.network.as_ref().is_some_and(Network::advance)
    }
}
