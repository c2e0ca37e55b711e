//! Leaving a path that has gone silent, and returning to it.
//!
//! A silent connection is not given up until a probe has failed on its own path, and worked on another. So congestion,
//! or a peer that is stopped, moves nothing. A *move* is a break made on purpose, after which the channel resumes.

use dapl_core::engine::{Adapter, EpId, HostLock, Path};

use super::Pool;
use super::health::{Change, Due, Host, SHORTEST_PAUSE, Search, Verdict};
use super::outage::Outage;
use super::side::{Answer, Role};
use crate::types::PeerIndex;

impl Pool {
    pub(super) fn host_of(&self, peer: PeerIndex) -> Option<&Host> {
        self.host_index(peer).map(|host| &self.hosts[host])
    }

    pub(super) fn host_index(&self, peer: PeerIndex) -> Option<usize> {
        self.peers[peer].host.map(|index| index as usize)
    }

    /// A connection has opened, and may have ended an outage.
    pub(super) fn note_path(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId, outage: Option<&Outage>) {
        let Some(path) = adapter.ep_path(ep) else { return };
        let Some(host) = self.learn_paths(adapter, peer, ep, path) else { return };
        adapter.watch_path(ep);
        self.channels[peer].allow_striping(self.hosts[host].rails(path).count() > 1);

        let (record, now) = (&mut self.peers[peer], adapter.now());
        let Some(&Outage { broken: Some(before), was_silent, .. }) = outage else { return record.home = None };
        if record.home.take_if(|home| **home == path).is_some() || self.hosts[host].is_better(path, before) {
            self.apply(adapter, (peer, host), path, Change::Up);
        } else if before != path {
            record.failovers = record.failovers.saturating_add(1);
            record.home.get_or_insert_with(|| Box::new(before));
            if was_silent {
                self.apply(adapter, (peer, host), before, Change::Down { taken: path });
            } else {
                self.hosts[host].suspect(before, path, now);
            }
            // Those that it passed over may have failed too, and be the first to work again.
            for better in self.hosts[host].by_preference() {
                if self.hosts[host].is_better(better, path) {
                    self.hosts[host].suspect(better, path, now);
                }
            }
        }
        self.plan_path_work(adapter, host);
    }

    /// The peer's host, if it has several paths and `path`, which `ep` has taken, is among them.
    fn learn_paths(&mut self, adapter: &Adapter, peer: PeerIndex, ep: EpId, path: Path) -> Option<usize> {
        let record = &mut self.peers[peer];
        let address = &record.name.address.as_ref()?.listener().adapter;
        let paths = || adapter.paths_to(address, ep);
        if record.host.is_none() {
            let host = self.hosts.find((address.clone(), adapter.peer_ports_id(ep)), paths)?;
            self.hosts[host].peers.push(peer);
            record.host = Some(host as u32);
        }
        let host = record.host? as usize;
        if !self.hosts[host].has(path) {
            self.hosts[host].learn(paths());
        }
        self.hosts[host].has(path).then_some(host)
    }

    /// Whether this host is the one of the two that decides and warns, where only one must.
    fn leads(&self, adapter: &Adapter, host: usize) -> bool {
        adapter.address().host_id() <= self.hosts[host].id
    }

    /// Every process of both hosts may see a change. One of them warns of it.
    fn apply(&mut self, adapter: &Adapter, (peer, host): (PeerIndex, usize), path: Path, change: Change) {
        let (name, now) = (adapter.describe_path(path), adapter.now());
        let (is_new, state, news) = match change {
            Change::Down { taken } => {
                let news = format!("{name} has failed, and {} takes its traffic", adapter.describe_path(taken));
                (self.hosts[host].mark_down(path, now), "down", news)
            }
            Change::Up => {
                (self.hosts[host].restore(path, now), "up", format!("{name} works again, and its traffic returns"))
            }
        };
        let [here, there] = [adapter.address().host_id(), self.hosts[host].id];
        if is_new
            && self.leads(adapter, host)
            && !self.hosts.has_announced_enough()
            && let job = self.endpoint_of(peer).job
            && let Some(announcement) = HostLock::try_take(format!("{job} {here} {there} {name} {state}").as_bytes())
        {
            self.hosts[host].hold_announcement(path, announcement);
            tracing::warn!("on the way to the host of {}, {news}", self.name(peer));
        }
    }

    /// The peer's connection is silent: probes every path to it, unless that is under way.
    pub fn connection_is_silent(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        let silent = self.peers[peer].connection.ep().and_then(|ep| adapter.ep_path(ep));
        let (Some(silent), Some(index), now) = (silent, self.host_index(peer), adapter.now()) else { return };
        let host = &mut self.hosts[index];
        // A search waits for a peer that is stopped, and meanwhile another of its host's may begin one.
        if !host.has(silent) || host.searches.iter().any(|search| search.peer == peer) || !host.take_search_turn(now) {
            return;
        }
        let paths = host.by_preference();
        host.searches.push(Search::new(peer, silent, &paths, now));
        for path in paths {
            self.probe_in_search(adapter, peer, path);
        }
    }

    fn probe_in_search(&mut self, adapter: &mut Adapter, peer: PeerIndex, path: Path) {
        if !self.dial_side(adapter, peer, Role::Probe(path), None) {
            self.probe_ended(adapter, peer, path, Answer::Unreached);
        }
    }

    pub(super) fn probe_ended(&mut self, adapter: &mut Adapter, peer: PeerIndex, path: Path, answer: Answer) {
        let (Some(host), now) = (self.host_index(peer), adapter.now()) else { return };
        let leads = self.leads(adapter, host);
        if let Some(change) = self.hosts[host].probe_ended(path, answer == Answer::Reached, leads, now) {
            self.apply(adapter, (peer, host), path, change);
        }
        self.plan_path_work(adapter, host);

        let searches = &mut self.hosts[host].searches;
        let Some(place) = searches.iter().position(|search| search.peer == peer) else { return };
        if !searches[place].take(path, answer, now) {
            return self.probe_in_search(adapter, peer, path);
        }
        let Some(verdict) = searches[place].verdict(now) else { return };
        let silent = searches.remove(place).silent;
        match verdict {
            _ if !self.peers[peer].connection.ep().is_some_and(|ep| adapter.is_silent(ep)) => {}
            Verdict::Stay => {}
            Verdict::Gone(why) => self.peer_is_gone(adapter, peer, &why),
            Verdict::MoveTo(path) => {
                for (other, _) in self.connected_peers(adapter, host).into_iter().filter(|(_, on)| *on == silent) {
                    self.move_connection(adapter, other, path, "its path has gone silent");
                }
            }
        }
    }

    /// Probes the paths that are down, and moves connections back to those that are restored, where that is due.
    pub(super) fn do_path_work(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        if self.next_path_work.take_if(|time| *time <= now).is_none() {
            return;
        }
        for host in 0..self.hosts.len() {
            while let Some(due) = self.hosts[host].take_due(now) {
                match due {
                    Due::Probe(path) => self.probe_again(adapter, host, path),
                    Due::Return(path) => self.return_to(adapter, host, path),
                }
            }
            self.plan_path_work(adapter, host);
        }
    }

    pub(super) fn plan_path_work(&mut self, adapter: &mut Adapter, host: usize) {
        if let Some(time) = self.hosts[host].next_due()
            && self.next_path_work.is_none_or(|planned| planned > time)
        {
            adapter.wake_at(*self.next_path_work.insert(time));
        }
    }

    fn probe_again(&mut self, adapter: &mut Adapter, host: usize, path: Path) {
        let peers = self.connected_peers(adapter, host);
        if peers.is_empty() {
            if self.hosts[host].peers.iter().all(|&peer| self.peers[peer].outage.is_none()) {
                self.hosts[host].forget(path);
            }
            return;
        }
        self.hosts[host].probes += 1;
        let (peer, _) = peers[self.hosts[host].probes % peers.len()];
        if self.dial_side(adapter, peer, Role::Probe(path), Some(3 * SHORTEST_PAUSE)) {
            self.hosts[host].probe_began(path, peer);
        }
    }

    fn return_to(&mut self, adapter: &mut Adapter, host: usize, path: Path) {
        for (peer, taken) in self.connected_peers(adapter, host) {
            let is_home = self.peers[peer].home.as_deref() == Some(&path);
            if taken != path && (is_home || self.hosts[host].is_better(path, taken)) {
                self.move_connection(adapter, peer, path, "a better path works again");
            }
        }
    }

    /// The peers on a host whose connections are open, with the paths of those.
    fn connected_peers(&self, adapter: &Adapter, host: usize) -> Vec<(PeerIndex, Path)> {
        let peers = self.hosts[host].peers.iter();
        peers.filter_map(|&peer| Some((peer, adapter.ep_path(self.resumable_ep(peer)?)?))).collect()
    }
}
