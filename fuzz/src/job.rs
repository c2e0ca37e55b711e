//! Real ranks that one thread drives, and a liar on the wires between them.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dapl_core::Secret;
use dapl_core::engine::Forger;
use hawser_transport::raw::{Access, Buffer, Domain, EndpointId, Group};
use hawser_transport::sim::{Datagrams, Faults, Network};
use hawser_transport::{Address, Completion, Error, Label, LinkKind, Peer, RegionOptions, Rights, Settings};

use super::edit::Edit;
use super::input::Input;
use super::ledger::Ledger;

pub const RANKS: usize = 3;
pub const REGION_KEY: u64 = 1;
const REGION_LEN: usize = 70_000;
const DESCRIPTORS: usize = 2;
/// Timers can keep a network going for ever.
const MOST_ROUNDS: usize = 200;

pub struct Job {
    pub ranks: Vec<Rank>,
    /// Without one, the ranks talk through real shm rings.
    pub network: Option<Network>,
    pub liar: Liar,
    /// Whether a newcomer is sure to find a descriptor, whatever the liar has tied up.
    has_room: bool,
}

pub struct Rank {
    pub domain: Domain<Ledger>,
    pub endpoint: EndpointId,
    pub address: Address,
    pub peers: Vec<Peer>,
    pub group: Option<Group>,
    pub is_closing: bool,
    /// The address of a region of `dapl-core`'s own, which only a forged frame can reach.
    pub landmark: u64,
    /// Its key, and the context of the memory behind both regions.
    region: (u32, usize),
}

#[derive(Default)]
pub struct Liar {
    forger: Forger,
    /// Each with how many packets to let by first, and whether to prove the result.
    pub plans: Vec<(u8, Edit, bool)>,
}

impl Liar {
    fn handle(&mut self, packet: &mut Vec<u8>) {
        for (_, edit, proves) in
            self.plans.extract_if(.., |(wait, ..)| wait.checked_sub(1).map(|n| *wait = n).is_none())
        {
            let original = packet.clone();
            edit.apply(packet);
            if proves {
                self.forger.prove(&original, packet);
            }
        }
        self.forger.overhear(packet);
    }

    fn handle_words(&mut self, words: &[AtomicU64]) {
        let mut packet: Vec<u8> = words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
        let first = packet[0];
        self.handle(&mut packet);
        // A forged frame takes the place of a cell's, and so needs the lap that publishes it.
        if packet.len() > size_of_val(words) {
            packet[0] = first & 0x7f;
        }
        words
            .iter()
            .zip(packet.as_chunks().0)
            .for_each(|(word, bytes)| word.store(u64::from_le_bytes(*bytes), Relaxed));
    }
}

impl Rank {
    fn open(network: Option<&Network>, is_well_known: bool) -> Self {
        let domain = match network {
            Some(network) => Domain::simulated(network, Ledger::default()),
            None => Domain::unattended(&Settings::default().with_links(&[LinkKind::Shm]), Ledger::default()).unwrap(),
        };
        let (endpoint, address, remote, context) = domain.with(|access| {
            let place = Address::well_known(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), 7));
            let endpoint =
                if is_well_known { access.open_endpoint_at(&place) } else { access.open_endpoint() }.unwrap();
            let (context, memory) = access.sink().lend(REGION_LEN);
            let options = RegionOptions::default().with_key(REGION_KEY);
            // SAFETY: the ledger leaves the memory alone until the region is closed.
            unsafe { access.register(memory.contiguous().unwrap(), REGION_LEN, options, 0) }.unwrap();
            let remote = access.adapter().register(memory.truncated(200), 0, Rights { read: true, write: true });
            (endpoint, access.address(endpoint).unwrap(), remote.unwrap(), context)
        });
        let (landmark, region) = (remote.address, (remote.key, context));
        Self { domain, endpoint, address, peers: Vec::new(), group: None, is_closing: false, landmark, region }
    }

    /// Posts an operation on `len` bytes, and returns its context.
    pub fn post<T>(
        &self,
        len: usize,
        post: impl FnOnce(&mut Access<'_, Ledger>, Buffer, usize) -> Result<T, Error>,
    ) -> usize {
        self.domain.with(|access| {
            let (context, buffer) = access.sink().lend(len);
            if post(access, buffer, context).is_err() {
                access.sink().end(context, false);
            }
            context
        })
    }

    pub fn close_regions(&self) {
        if self.domain.close_region(REGION_KEY).is_ok() {
            self.domain.with(|access| {
                access.adapter().deregister(self.region.0);
                access.sink().end(self.region.1, true);
            });
        }
    }

    pub fn drain(&mut self) -> bool {
        self.is_closing = true;
        self.domain.with(|access| access.drain(self.endpoint))
    }
}

impl Job {
    pub fn choose(input: &mut Input<'_>) -> Self {
        let simulated = |short_writes| Network::new(0, Faults { short_writes, ..Faults::default() });
        let wiring = input.below(7);
        let network = match wiring {
            0 | 1 => Some(simulated(false)),
            2 => Some(simulated(true)),
            3 => Some(simulated(false).with_ucm(Datagrams { retries: 3, ..Datagrams::default() })),
            // So few that connections are closed and made again.
            4 => Some(simulated(false).with_descriptors(DESCRIPTORS)),
            _ => None,
        };
        let well_known = if network.is_some() { input.below(RANKS + 1) } else { 0 };
        let mut ranks: Vec<_> = (0..RANKS).map(|rank| Rank::open(network.as_ref(), rank < well_known)).collect();
        let addresses: Vec<_> = ranks.iter().map(|rank| rank.address.clone()).collect();
        let mut liar = Liar::default();
        for rank in &mut ranks {
            liar.forger.learn(Secret::from_bytes(*rank.address.to_bytes()[3..].first_chunk().unwrap()));
            let insert = |address| rank.domain.with(|access| access.insert(rank.endpoint, address)).unwrap();
            rank.peers = addresses.iter().map(insert).collect();
            rank.group = rank.domain.with(|access| access.group(rank.endpoint, &rank.peers, 0)).ok();
        }
        Self { ranks, network, liar, has_room: wiring < 4 }
    }

    /// Gives every rank a turn, or if none has anything to do, delivers a packet. False once all is at rest.
    fn round(&mut self) -> bool {
        let mut worked = false;
        for turn in 0..self.ranks.len() {
            if self.network.is_none() && !self.liar.plans.is_empty() {
                for rank in &self.ranks {
                    rank.domain
                        .with(|access| access.adapter().tamper_with_rings(|words| self.liar.handle_words(words)));
                }
            }
            worked |= self.ranks[turn].domain.progress();
        }
        worked || self.deliver()
    }

    pub fn deliver(&mut self) -> bool {
        self.network.as_ref().is_some_and(|network| {
            network.tamper_with_next(|packet| self.liar.handle(packet));
            network.advance()
        })
    }

    pub fn run(&mut self, rounds: usize) {
        (0..rounds).all(|_| self.round());
    }

    /// Lets what is under way run out, and checks that the lies have harmed nothing but their own connections.
    pub fn finish(mut self) {
        self.run(MOST_ROUNDS);
        self.liar.plans.clear();
        if self.has_room && !self.ranks[0].is_closing {
            self.check_a_newcomer_is_served();
        }
        for _ in 0..3 {
            if self.ranks.iter_mut().filter_map(|rank| (!rank.drain()).then_some(())).count() == 0 {
                break;
            }
            self.run(MOST_ROUNDS / 4);
        }
        for rank in self.ranks {
            rank.close_regions();
            // A connection that waits for the rest of a forged frame never drains.
            let _ = rank.domain.close_endpoint(rank.endpoint);
            rank.domain.with(|access| access.sink().audit());
        }
        assert_eq!(self.network.map_or(0, |network| network.open_streams()), 0);
    }

    fn check_a_newcomer_is_served(&mut self) {
        let newcomer = Rank::open(self.network.as_ref(), false);
        let send = newcomer.post(1, |access, buffer, context| {
            let to = access.insert(newcomer.endpoint, &self.ranks[0].address)?;
            access.send(to, Label::untagged(), buffer, Completion::Delivered, context)
        });
        self.ranks.push(newcomer);
        let outcome = (0..50 * MOST_ROUNDS).find_map(|_| {
            self.round();
            self.ranks[RANKS].domain.with(|access| access.sink().outcome(send))
        });
        assert_eq!(outcome, Some(true), "a rank that was lied to takes no message from an honest one");
    }
}
