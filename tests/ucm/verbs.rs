//! What only a real device shows.

use std::time::Duration;

use dapl_core::{ConnectionEvent, Ep, Evd, Event, Ia, LinkKind, Manager, Psp, Pz, Secret, Settings, Target};

const PATIENCE: Duration = Duration::from_secs(60);

struct Node {
    ia: Ia,
    pz: Pz,
    evd: Evd,
}

impl Node {
    fn open(links: &[LinkKind], retries: u32) -> Self {
        let mut settings = Settings::default().with_links(links);
        (settings.manager, settings.manager_retries) = (Manager::Ucm, retries);
        let ia = Ia::open(&settings).unwrap();
        Self { pz: Pz::new(&ia).unwrap(), evd: Evd::new(&ia, 1024).unwrap(), ia }
    }

    fn listen(&self) -> Psp {
        Psp::new(&self.ia, &self.evd, None, Some(Secret::random().unwrap())).unwrap()
    }

    fn next(&self) -> Event {
        self.evd.wait(1, Some(PATIENCE)).unwrap().event.expect("no event came")
    }

    fn next_change(&self) -> ConnectionEvent {
        match self.next() {
            Event::Connection { event, .. } => event,
            other => panic!("{other:?} is not a connection event"),
        }
    }

    /// Connects to `target`, which leads to `listener`.
    fn join(&self, listener: &Self, target: &Target) -> [Ep; 2] {
        let [ours, theirs] = [self, listener].map(|node| Ep::new(&node.pz, &node.evd).unwrap());
        ours.connect(target, &[], None).unwrap();
        let Event::Request(cr) = listener.next() else { panic!("expected a request") };
        cr.accept(&theirs, &[]).unwrap();
        for node in [self, listener] {
            assert_eq!(node.next_change(), ConnectionEvent::Established(Vec::new()));
        }
        [ours, theirs]
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_peer_costs_no_descriptor_and_every_disconnect_is_heard() {
    const PEERS: usize = 100;
    let [requester, listener] = [(); 2].map(|()| Node::open(&[LinkKind::Verbs], 15));
    let psp = listener.listen();
    let (ours, _theirs): (Vec<_>, Vec<_>) = (0..PEERS).map(|_| requester.join(&listener, psp.target()).into()).unzip();
    let open = std::fs::read_dir("/proc/self/fd").unwrap().count();
    assert!(open < PEERS, "{open} descriptors");
    drop((ours, requester));
    for _ in 0..PEERS {
        assert_eq!(listener.next_change(), ConnectionEvent::Disconnected);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_connection_takes_the_best_link_and_tcp_when_datagrams_get_no_answer() {
    let listener = Node::open(LinkKind::ALL, 15);
    let psp = listener.listen();
    let near = Node::open(LinkKind::ALL, 15).join(&listener, psp.target());
    let far = Node::open(&[LinkKind::Verbs, LinkKind::Tcp], 15).join(&listener, psp.target());

    // The listener's host and qualifier, but the datagram queue pair of an adapter that has closed.
    let impatient = Node::open(&[LinkKind::Verbs, LinkKind::Tcp], 0);
    let address = Node::open(LinkKind::ALL, 15).ia.address().clone();
    let cut_off = impatient.join(&listener, &Target { address, ..psp.target().clone() });

    let links = [&near, &far, &cut_off].map(|[ours, _]| ours.link().unwrap());
    assert_eq!(links, [LinkKind::Shm, LinkKind::Verbs, LinkKind::Tcp]);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_connection_that_finds_no_listener_by_datagrams_is_tried_over_tcp() {
    let [requester, listener] = [(); 2].map(|()| Node::open(&[LinkKind::Verbs, LinkKind::Tcp], 15));
    let closed = listener.listen().target().clone();
    let ep = Ep::new(&requester.pz, &requester.evd).unwrap();
    ep.connect(&closed, &[], None).unwrap();
    let event = requester.next_change();
    assert!(matches!(&event, ConnectionEvent::NonPeerRejected(why) if why.starts_with("tcp to ")), "{event:?}");
}
