//! Simulated ranks that accept every request and record what happens.

use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, Engine, EpId, Event, Handler, Head, Loan, Target};
use dapl_core::sim::{Datagrams, Fate, Faults, Network};
use dapl_core::{Close, ConnectionEvent, DtoError};

/// The ranks look at the network this often, so that many datagrams share a round of passes.
const TICK: Duration = Duration::from_millis(1);
/// Virtual time after which a run counts as hung.
const LIMIT: Duration = Duration::from_secs(1000);

/// What one side sees of a connection.
#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Request,
    Message,
    Event(ConnectionEvent),
}

pub const ESTABLISHED: Seen = Seen::Event(ConnectionEvent::Established(Vec::new()));
pub const DISCONNECTED: Seen = Seen::Event(ConnectionEvent::Disconnected);

/// An endpoint's context is its peer's rank, and so is the index here.
pub struct Rank {
    pub seen: Vec<Vec<Seen>>,
    pub endpoints: Vec<Option<EpId>>,
    /// For each peer: how to close, as soon as the connection is open and one message is sent.
    pub plans: Vec<Option<Close>>,
}

impl Handler for Rank {
    fn arrived(&mut self, peer: u64, _: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
        self.seen[peer as usize].push(Seen::Message);
        Ok(())
    }

    fn landed(&mut self, _: u64, _: Buffer) {}

    fn event(&mut self, adapter: &mut Adapter, event: Event) {
        match event {
            Event::Request { cr, private_data, .. } => {
                let peer = usize::from_le_bytes(private_data.try_into().unwrap());
                self.seen[peer].push(Seen::Request);
                let ep = *self.endpoints[peer].insert(adapter.create_ep(peer as u64, 0));
                adapter.accept(cr, ep, &[]).unwrap();
            }
            Event::Connection { context, ep, event } => {
                let (peer, event) = (context as usize, Seen::Event(event));
                if let Some(close) = self.plans[peer].filter(|_| event == ESTABLISHED) {
                    adapter.inject(ep, [0; 3], &Buffer::empty());
                    adapter.disconnect(ep, close).unwrap();
                }
                self.seen[peer].push(event);
            }
            _ => {}
        }
    }
}

pub struct Cluster {
    pub network: Network,
    pub engines: Vec<Engine<Rank>>,
    pub targets: Vec<Target>,
}

impl Cluster {
    pub fn new(size: usize, seed: u64, datagrams: Datagrams) -> Self {
        let faults = Faults { max_delay: datagrams.max_delay, ..Faults::default() };
        let network = Network::new(seed, faults).with_ucm(datagrams);
        let rank = || Rank { seen: vec![Vec::new(); size], endpoints: vec![None; size], plans: vec![None; size] };
        let engines: Vec<_> = (0..size).map(|_| Engine::simulated(&network, rank())).collect();
        let listen = |engine: &Engine<Rank>| {
            let adapter = &mut engine.lock().adapter;
            let secret = adapter.new_secret().ok();
            let (_, qualifier) = adapter.listen(None, secret, 0).unwrap();
            Target { address: adapter.address().clone(), qualifier, secret }
        };
        Self { targets: engines.iter().map(listen).collect(), network, engines }
    }

    pub fn connect(&self, from: usize, to: usize) {
        let state = &mut *self.engines[from].lock();
        let ep = *state.handler.endpoints[to].insert(state.adapter.create_ep(to as u64, 0));
        state.adapter.connect(ep, self.targets[to].clone(), &from.to_le_bytes(), None).unwrap();
    }

    pub fn with_ep<T>(&self, rank: usize, peer: usize, act: impl FnOnce(&mut Adapter, EpId) -> T) -> T {
        let state = &mut *self.engines[rank].lock();
        act(&mut state.adapter, state.handler.endpoints[peer].unwrap())
    }

    pub fn seen(&self, rank: usize, peer: usize) -> Vec<Seen> {
        self.engines[rank].lock().handler.seen[peer].clone()
    }

    /// Lets `rank` send so many datagrams, and loses the `lost` after them.
    pub fn lose(&self, rank: usize, sent: usize, lost: usize) {
        let fates = [vec![Fate::Sent; sent], vec![Fate::Lost; lost]].concat();
        self.network.script_datagrams(&self.targets[rank].address, fates);
    }

    /// False once nothing more can happen.
    pub fn step(&self) -> bool {
        while self.engines.iter().fold(false, |busy, engine| engine.lock().progress() | busy) {}
        assert!(self.network.now() < LIMIT, "it never comes to rest");
        self.network.advance_through(TICK)
    }

    pub fn run(&self) {
        while self.step() {}
    }

    /// Runs until all is quiet, and checks that no manager entry and no queue pair remains.
    #[track_caller]
    pub fn expect_nothing_left(&self) {
        self.run();
        assert_eq!(self.engines.iter().map(|engine| engine.lock().adapter.ucm_entries()).max(), Some(0));
        assert_eq!(self.network.open_streams(), 0);
    }
}
