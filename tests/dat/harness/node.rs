//! An IA with what every test needs of it, and endpoints on it.

use std::ops::Deref;
use std::rc::Rc;

use dapl_core::{
    Completion, ConnectionEvent, Cr, DtoError, Ep, Evd, Event, Ia, Lmr, Operation, Psp, Pz, Rights, Secret,
};

use super::World;

#[derive(Clone)]
pub struct Node<'w> {
    pub world: &'w World,
    pub ia: Rc<Ia>,
    pub pz: Pz,
    /// Takes connection requests.
    pub requests: Evd,
}

/// An endpoint with an EVD of its own for all its events.
pub struct Side<'w> {
    pub node: Node<'w>,
    pub ep: Ep,
    pub evd: Evd,
}

impl World {
    pub fn node(&self) -> Node<'_> {
        self.node_on(self.open())
    }

    pub fn node_on(&self, ia: Rc<Ia>) -> Node<'_> {
        Node { world: self, pz: Pz::new(&ia).unwrap(), requests: Evd::new(&ia, 256).unwrap(), ia }
    }

    /// A requester connected to an accepter on another IA.
    pub fn pair(&self) -> (Side<'_>, Side<'_>) {
        let (a, b) = (self.node().side(), self.node().side());
        a.join(&b);
        (a, b)
    }
}

impl<'w> Node<'w> {
    pub fn side(&self) -> Side<'w> {
        self.side_with(|pz, evd| Ep::new(pz, evd).unwrap())
    }

    pub fn side_with(&self, make: impl FnOnce(&Pz, &Evd) -> Ep) -> Side<'w> {
        let evd = Evd::new(&self.ia, 2000).unwrap();
        Side { node: self.clone(), ep: make(&self.pz, &evd), evd }
    }

    pub fn listen(&self) -> Psp {
        Psp::new(&self.ia, &self.requests, None, Some(Secret::random().unwrap())).unwrap()
    }

    #[track_caller]
    pub fn request(&self) -> Cr {
        match self.world.next(&self.requests) {
            Event::Request(cr) => cr,
            other => panic!("{other:?} is not a request"),
        }
    }

    /// A region that peers may read and write.
    pub fn region(&self, bytes: &[u8]) -> Lmr {
        let lmr = self.blank(bytes.len());
        lmr.write(0, bytes).unwrap();
        lmr
    }

    pub fn blank(&self, len: usize) -> Lmr {
        Lmr::with_rights(&self.pz, len, Rights { read: true, write: true }).unwrap()
    }
}

impl<'w> Deref for Side<'w> {
    type Target = Node<'w>;

    fn deref(&self) -> &Node<'w> {
        &self.node
    }
}

impl Side<'_> {
    pub fn dial(&self, psp: &Psp, private_data: &[u8]) {
        self.ep.connect(&self.world.target(psp), private_data, None).unwrap();
    }

    #[track_caller]
    pub fn join(&self, accepter: &Side<'_>) {
        let psp = accepter.listen();
        self.dial(&psp, &[]);
        self.accepted_by(accepter, &accepter.request());
    }

    #[track_caller]
    pub fn accepted_by(&self, accepter: &Side<'_>, cr: &Cr) {
        cr.accept(&accepter.ep, &[]).unwrap();
        for side in [self, accepter] {
            assert_eq!(side.connection_event(), ConnectionEvent::Established(Vec::new()));
            assert_eq!(side.ep.link(), Some(self.world.link.kind()));
        }
    }

    /// Sends from a region that is dropped at once.
    pub fn send(&self, bytes: &[u8], cookie: u64) {
        self.ep.post_send(&[self.region(bytes).segment(..)], cookie).unwrap();
    }

    pub fn receive(&self, len: usize, cookie: u64) -> Lmr {
        let lmr = self.blank(len);
        self.ep.post_receive(&[lmr.segment(..)], cookie).unwrap();
        lmr
    }

    #[track_caller]
    pub fn connection_event(&self) -> ConnectionEvent {
        match self.world.next(&self.evd) {
            Event::Connection { ep, event, .. } if ep == self.ep.id() => event,
            other => panic!("{other:?} is not this endpoint's connection event"),
        }
    }

    #[track_caller]
    pub fn completion(&self) -> Completion {
        match self.world.next(&self.evd) {
            Event::Completion(completion) if completion.ep == self.ep.id() => completion,
            other => panic!("{other:?} is not this endpoint's completion"),
        }
    }

    #[track_caller]
    pub fn completes(&self, operation: Operation, cookie: u64, result: Result<usize, DtoError>) {
        let found = self.completion();
        assert_eq!((found.operation, found.cookie, found.result), (operation, cookie, result));
    }

    /// The end that the other side's failure brings. Only some cards tell of a request that they refuse, and the reason
    /// that a peer sends may lose the race with its disconnect.
    #[track_caller]
    pub fn is_ended_by_peers(&self, error: DtoError) {
        match self.connection_event() {
            ConnectionEvent::Disconnected if self.world.has_card() => {}
            event => assert_is!(event, ConnectionEvent::Broken(found, _) if found == error),
        }
    }

    /// A send that the peer refuses. A card may have acknowledged it before that.
    #[track_caller]
    pub fn is_refused(&self, cookie: u64, error: DtoError) {
        let Completion { operation, cookie: found, result, .. } = self.completion();
        assert_eq!((operation, found), (Operation::Send, cookie));
        assert!(result == Err(error) || self.world.has_card(), "{result:?}");
        self.is_ended_by_peers(error);
    }

    /// Proves that the connection to `peer` carries a message.
    #[track_caller]
    pub fn reaches(&self, peer: &Side<'_>) {
        let inbox = peer.receive(4, 77);
        self.send(b"ping", 78);
        peer.completes(Operation::Receive, 77, Ok(4));
        self.completes(Operation::Send, 78, Ok(4));
        assert_eq!(inbox.segment(..).to_vec().unwrap(), b"ping");
    }

    #[track_caller]
    pub fn hears_no_more(&self) {
        self.world.settle();
        assert_is!(self.evd.dequeue(), Ok(None));
    }
}
