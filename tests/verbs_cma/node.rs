//! An IA under `cma`, and endpoints on it.

use std::env;
use std::net::IpAddr;
use std::time::Duration;

use dapl_core::{
    ConnectionEvent, Cr, Ep, Evd, Event, Ia, LinkKind, Lmr, Manager, Psp, Pz, ReadLimits, Secret, Settings, Target,
};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn device_ip() -> IpAddr {
    env::var("RXE_ADDR").expect("scripts/test-verbs sets RXE_ADDR").parse().unwrap()
}

pub fn reads(incoming: u8, outgoing: u8) -> ReadLimits {
    ReadLimits { incoming, outgoing }
}

pub fn next(evd: &Evd) -> Event {
    evd.wait(1, Some(PATIENCE)).unwrap().event.expect("no event came")
}

pub struct Node {
    pub ia: Ia,
    pub pz: Pz,
    pub requests: Evd,
}

/// An endpoint with an EVD of its own.
pub struct Side {
    pub ep: Ep,
    pub evd: Evd,
}

impl Node {
    pub fn new() -> Self {
        Self::with(Manager::Cma, &[LinkKind::Verbs])
    }

    pub fn with(manager: Manager, links: &[LinkKind]) -> Self {
        let mut settings = Settings::from_env().unwrap().with_links(links);
        settings.manager = manager;
        let ia = Ia::open(&settings).unwrap();
        Self { pz: Pz::new(&ia).unwrap(), requests: Evd::new(&ia, 64).unwrap(), ia }
    }

    pub fn side(&self) -> Side {
        let evd = Evd::new(&self.ia, 16).unwrap();
        Side { ep: Ep::new(&self.pz, &evd).unwrap(), evd }
    }

    pub fn listen(&self, qualifier: Option<u16>, secret: Option<Secret>) -> Psp {
        Psp::new(&self.ia, &self.requests, qualifier, secret).unwrap()
    }

    pub fn request(&self) -> Cr {
        let Event::Request(cr) = next(&self.requests) else { panic!("that is no request") };
        cr
    }

    /// Connects `requester`, by way of `target`, to `accepter`, which is this node's.
    #[track_caller]
    pub fn join(&self, requester: &Side, target: &Target, accepter: &Side) {
        requester.ep.connect(target, &[], None).unwrap();
        self.accept(requester, &self.request(), accepter);
    }

    #[track_caller]
    pub fn accept(&self, requester: &Side, cr: &Cr, accepter: &Side) {
        cr.accept(&accepter.ep, &[]).unwrap();
        for side in [requester, accepter] {
            let event = side.event();
            assert!(matches!(event, ConnectionEvent::Established(_)), "{event:?}");
        }
    }
}

impl Side {
    #[track_caller]
    pub fn event(&self) -> ConnectionEvent {
        match next(&self.evd) {
            Event::Connection { event, .. } => event,
            other => panic!("{other:?} is no connection event"),
        }
    }

    pub fn expect_message(&self) -> Lmr {
        let inbox = Lmr::new(&self.ep.pz(), 4).unwrap();
        self.ep.post_receive(&[inbox.segment(..)], 0).unwrap();
        inbox
    }

    /// Proves that a message gets to `inbox`, which is `peer`'s oldest receive.
    #[track_caller]
    pub fn reaches(&self, peer: &Side, inbox: &Lmr) {
        let outbox = Lmr::new(&self.ep.pz(), 4).unwrap();
        outbox.write(0, b"ping").unwrap();
        self.ep.post_send(&[outbox.segment(..)], 0).unwrap();
        for side in [self, peer] {
            let event = next(&side.evd);
            assert!(matches!(&event, Event::Completion(completion) if completion.result == Ok(4)), "{event:?}");
        }
        assert_eq!(inbox.segment(..).to_vec().unwrap(), b"ping");
    }
}
