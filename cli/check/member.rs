//! What every rank does: it connects to all, tells rank 0 how that went, and measures as it is told.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use hawser_transport::{Completion, Job, PeerState, Selector};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use super::echo::{self, LONG_PING, PING, Speed};
use crate::error::Error;
use crate::host::Host;
use crate::progress;

const NOTE: u64 = 1;
/// How often a rank that waits looks at something else.
pub const GLANCE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub enum Note {
    Connected(usize, Findings),
    /// Asks for the speed to this rank.
    Measure(usize),
    Measured {
        from: usize,
        to: usize,
        speed: Result<Speed, String>,
    },
    /// Whether all is well.
    Finished(bool),
}

/// How one rank's connections went.
#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub host: Host,
    /// The ranks that each link carries.
    pub links: BTreeMap<String, Vec<usize>>,
    /// The RDMA port that it prefers, and why.
    pub port: Option<String>,
    /// How many ranks each of its RDMA ports carries.
    pub carried_by_port: BTreeMap<String, usize>,
    /// The first rank that it could not reach, and why.
    pub failure: Option<(usize, String)>,
}

pub struct Member<'j> {
    pub job: &'j Job,
    inbox: Vec<u8>,
}

impl<'j> Member<'j> {
    pub fn new(job: &'j Job) -> Self {
        // Findings list each rank once.
        Self { job, inbox: vec![0; LONG_PING + 10 * job.size()] }
    }

    pub fn connect(&self, patience: Duration) -> Result<Findings, Error> {
        let (endpoint, peers) = (self.job.endpoint(), self.job.peers());
        let bar = if self.job.rank() == 0 { progress::bar("Connecting", peers.len()) } else { ProgressBar::hidden() };
        let mut connecting = endpoint.start_connect_all(peers, patience);
        while !connecting.test_for(GLANCE) {
            if !bar.is_hidden() {
                bar.set_position(peers.iter().filter(|peer| endpoint.link(**peer).is_some()).count() as u64);
            }
        }
        let failures = match connecting.wait().0 {
            Ok(()) => Default::default(),
            Err(hawser_transport::Error::Unconnected(failures)) => failures,
            Err(other) => return Err(other.into()),
        };

        let mut findings = Findings {
            host: Host::this(),
            links: BTreeMap::new(),
            port: endpoint.rdma_port(),
            carried_by_port: BTreeMap::new(),
            failure: None,
        };
        for (rank, &peer) in peers.iter().enumerate().filter(|(rank, _)| *rank != self.job.rank()) {
            let info = endpoint.peer_info(peer)?;
            if let Some(port) = info.rdma_path.as_ref().and_then(|path| path.split_whitespace().next()) {
                *findings.carried_by_port.entry(port.into()).or_default() += 1;
            }
            match (failures.iter().find(|failure| failure.peer == peer), info.link) {
                (None, Some(link)) => findings.links.entry(link.to_string()).or_default().push(rank),
                (failure, _) => {
                    let cause = || failure.map_or("it has left".into(), ToString::to_string);
                    findings.failure.get_or_insert_with(|| (rank, cause()));
                }
            }
        }
        Ok(findings)
    }

    /// The part of every rank but 0. It ends with rank 0's verdict.
    pub fn serve(&mut self, findings: Findings) -> Result<bool, Error> {
        let (me, host) = (self.job.rank(), findings.host.name.clone());
        let cut_off = |cause| Error::CutOff { rank: me, host: host.clone(), cause };
        if let Some((0, cause)) = &findings.failure {
            // Rank 0 fails the job for this. If this rank did, a launcher might end rank 0 before it has reported.
            writeln!(io::stderr(), "hawser: {}", cut_off(cause.clone()))?;
            return Ok(true);
        }
        self.job.endpoint().watch(self.job.peers()[0])?;
        self.tell(0, &Note::Connected(me, findings))?;
        loop {
            // Asked first, so that its last words are heard.
            let failure = self.failure_of(0);
            match (self.listen()?, failure) {
                (Some(Note::Measure(to)), _) => self.tell(0, &self.measure(to))?,
                (Some(Note::Finished(is_healthy)), _) => return Ok(is_healthy),
                (None, Some(cause)) => return Err(cut_off(cause)),
                _ => {}
            }
        }
    }

    pub fn measure(&self, to: usize) -> Note {
        let peer = self.job.peers().get(to).ok_or(hawser_transport::Error::UnknownPeer);
        let speed = peer.and_then(|&peer| echo::measure(self.job.endpoint(), peer));
        Note::Measured { from: self.job.rank(), to, speed: speed.map_err(|cause| cause.to_string()) }
    }

    /// Never waits, so that one stuck rank holds up nobody.
    pub fn tell(&self, rank: usize, note: &Note) -> Result<(), Error> {
        let bytes = serde_json::to_vec(note).map_err(Error::Garbled)?;
        let mut sending = self.job.endpoint().start_send(self.job.peers()[rank], NOTE, bytes, Completion::Buffered);
        if sending.test() { Ok(sending.wait().0?) } else { Ok(()) }
    }

    /// Answers pings until a note comes, or nothing does for a moment.
    pub fn listen(&mut self) -> Result<Option<Note>, Error> {
        let endpoint = self.job.endpoint();
        loop {
            match endpoint.recv_timeout(Selector::tagged(PING).ignoring(PING ^ NOTE), &mut self.inbox, GLANCE) {
                Ok(status) if status.label.tag == Some(PING) => echo::answer(endpoint, status.source),
                Ok(status) => return serde_json::from_slice(&self.inbox[..status.len]).map_err(Error::Garbled),
                Err(hawser_transport::Error::TimedOut | hawser_transport::Error::Peer(_)) => return Ok(None),
                Err(other) => return Err(other.into()),
            }
        }
    }

    pub fn failure_of(&self, rank: usize) -> Option<String> {
        let info = self.job.endpoint().peer_info(self.job.peers()[rank]).ok()?;
        info.failure.filter(|_| info.state != PeerState::Connected).map(|failure| failure.to_string())
    }
}
