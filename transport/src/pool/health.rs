//! What is known of the paths to each host that has several: which are down, and when to try those again.
//!
//! Nothing here does I/O or reads a clock. `failover` acts on it.

use std::time::Duration;

use dapl_core::IaAddress;
use dapl_core::engine::{GradedPath, HostLock, Path};
use foldhash::HashMap;

use super::side::Answer;
use crate::types::PeerIndex;

/// How long a path must answer before traffic returns to it. That doubles each time it fails again within `FORGIVEN_AFTER`.
const FIRST_HOLD_DOWN: Duration = Duration::from_secs(4);
const MOST_DOUBLINGS: u32 = 7;
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);
/// A path that is down is probed after a quarter of the time for which it has been, within these limits.
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A move can lose to the peer's own dial, so it is made up to this many times.
const RETURNS: u8 = 3;
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(4);
/// A silent path that fails a probe sooner than this gets a second, since congestion drops packets too.
const SECOND_CHANCE_WITHIN: Duration = Duration::from_millis(900);
/// A probe that timed out says nothing of a path after this. The peer was stopped, and so answered the others late.
const TIMEOUT_LIFETIME: Duration = Duration::from_millis(1500);
const MOST_ANNOUNCEMENTS: usize = 64;
/// By then the host's other processes have seen a return too.
const ANNOUNCEMENT_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Hosts {
    all: Vec<Host>,
    /// By the peers' address, and a number for their RDMA ports.
    by_key: HashMap<(IaAddress, u128), usize>,
}

/// The peers of one host that have the same addresses and ports, as all usually do.
pub(super) struct Host {
    pub id: u64,
    /// Those that have ever connected.
    pub peers: Vec<PeerIndex>,
    /// Best first.
    paths: Vec<PathRecord>,
    pub searches: Vec<Search>,
    next_search: Duration,
    search_pause: Duration,
    /// Counts the probes of paths that are down, which go to the host's peers in turn.
    pub probes: usize,
}

struct PathRecord {
    graded: GradedPath,
    health: Health,
    /// How often it has failed lately, and when last.
    failures: u32,
    failed_at: Duration,
    /// Keeps the other processes of this host from announcing its latest change too.
    announcement: Option<HostLock>,
}

#[derive(Clone, Copy)]
enum Health {
    Up,
    /// A connection has left it or passed it over, though this side saw no silence. The peer may only prefer another, so a probe decides.
    Suspect {
        taken: Path,
        probe: Probe,
    },
    Down {
        answers_since: Option<Duration>,
        probe: Probe,
    },
    /// It is up again, and the connections that left it are to be moved back.
    Restored {
        next_return: Duration,
        returns_left: u8,
    },
    /// They have been, and only its announcement is left.
    Settling {
        until: Duration,
    },
}

#[derive(Clone, Copy)]
enum Probe {
    DueAt(Duration),
    Awaited(PeerIndex),
}

/// What has become of a path.
pub(super) enum Change {
    /// It has failed, and `taken` has its traffic.
    Down {
        taken: Path,
    },
    Up,
}

/// What is due for a path.
pub(super) enum Due {
    Probe(Path),
    Return(Path),
}

/// A probe of every path to one peer, whose connection is silent.
pub(super) struct Search {
    pub peer: PeerIndex,
    pub silent: Path,
    /// In the order of preference.
    answers: Vec<(Path, Option<Answer>)>,
    /// Until when the silent path may have a second probe.
    second_chance: Option<Duration>,
    /// When it answered its last, or failed to.
    tried_at: Duration,
}

/// What a search has found.
pub(super) enum Verdict {
    /// The silent path answers after all, or none does.
    Stay,
    MoveTo(Path),
    /// None does, and the host says that the peer does not listen, as the text tells.
    Gone(String),
}

impl Hosts {
    /// The host that is known by `key`, which is added if it has several `paths`.
    pub fn find(&mut self, key: (IaAddress, u128), paths: impl FnOnce() -> Vec<GradedPath>) -> Option<usize> {
        if let Some(&index) = self.by_key.get(&key) {
            return Some(index);
        }
        let paths = Some(paths()).filter(|paths| paths.len() > 1)?;
        let mut host = Host {
            id: key.0.host_id(),
            peers: Vec::new(),
            paths: Vec::new(),
            searches: Vec::new(),
            next_search: Duration::ZERO,
            search_pause: SHORTEST_PAUSE,
            probes: 0,
        };
        host.learn(paths);
        self.by_key.insert(key, self.all.len());
        self.all.push(host);
        Some(self.all.len() - 1)
    }

    /// Whether this process holds as many descriptors for announcements as it should.
    pub fn has_announced_enough(&self) -> bool {
        let paths = self.all.iter().flat_map(|host| &host.paths);
        paths.filter(|record| record.announcement.is_some()).count() >= MOST_ANNOUNCEMENTS
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

impl std::ops::Index<usize> for Hosts {
    type Output = Host;

    fn index(&self, index: usize) -> &Host {
        &self.all[index]
    }
}

impl std::ops::IndexMut<usize> for Hosts {
    fn index_mut(&mut self, index: usize) -> &mut Host {
        &mut self.all[index]
    }
}

impl Host {
    pub fn learn(&mut self, paths: Vec<GradedPath>) {
        for graded in paths {
            if !self.has(graded.path) {
                let (health, failed_at) = (Health::Up, Duration::ZERO);
                self.paths.push(PathRecord { graded, health, failures: 0, failed_at, announcement: None });
            }
        }
        self.paths.sort_by_key(|record| record.graded.grade);
    }

    /// Whether a search may begin now. Those that follow each other closely slow down.
    pub fn take_search_turn(&mut self, now: Duration) -> bool {
        let Some(overdue) = now.checked_sub(self.next_search) else { return false };
        let longer = (self.search_pause * 3 / 2).min(LONGEST_SEARCH_PAUSE);
        self.search_pause = if overdue < LONGEST_SEARCH_PAUSE { longer } else { SHORTEST_PAUSE };
        self.next_search = now + self.search_pause;
        true
    }

    pub fn has(&self, path: Path) -> bool {
        self.record(path).is_some()
    }

    pub fn is_down(&self, path: Path) -> bool {
        self.record(path).is_some_and(|record| matches!(record.health, Health::Down { .. }))
    }

    pub fn is_better(&self, path: Path, than: Path) -> bool {
        self.record(path).zip(self.record(than)).is_some_and(|(path, than)| path.graded.grade < than.graded.grade)
    }

    /// All of them, best first, but those that are down last.
    pub fn by_preference(&self) -> Vec<Path> {
        let mut paths: Vec<_> = self.paths.iter().map(|record| record.graded.path).collect();
        paths.sort_by_key(|path| self.is_down(*path));
        paths
    }

    /// The rails that are as good as `taken`.
    pub fn rails(&self, taken: Path) -> impl Iterator<Item = Path> {
        let grade = self.record(taken).map(|record| record.graded.grade);
        let all = self.paths.iter().map(|record| record.graded);
        all.filter(move |graded| graded.is_rail && Some(graded.grade) == grade).map(|graded| graded.path)
    }

    /// Those that are not down, unless only one is.
    pub fn working_rails(&self, taken: Path) -> Vec<Path> {
        let working: Vec<_> = self.rails(taken).filter(|path| !self.is_down(*path)).collect();
        if working.len() > 1 { working } else { Vec::new() }
    }

    /// A connection has left `path`, or passed it over, for `taken`.
    pub fn suspect(&mut self, path: Path, taken: Path, now: Duration) {
        if let Some(record) = self.record_mut(path).filter(|record| record.health.probe().is_none()) {
            record.health = Health::Suspect { taken, probe: Probe::DueAt(now) };
            record.announcement = None;
        }
    }

    /// False if it was down already.
    pub fn mark_down(&mut self, path: Path, now: Duration) -> bool {
        let was_down = self.is_down(path);
        let Some(record) = self.record_mut(path).filter(|_| !was_down) else { return false };
        record.failures = if now - record.failed_at < FORGIVEN_AFTER { record.failures + 1 } else { 1 };
        record.failed_at = now;
        record.health = Health::Down { answers_since: None, probe: Probe::DueAt(now + SHORTEST_PAUSE) };
        record.announcement = None;
        true
    }

    /// False if it was not down.
    pub fn restore(&mut self, path: Path, now: Duration) -> bool {
        let was_down = self.is_down(path);
        let Some(record) = self.record_mut(path).filter(|_| was_down) else { return false };
        record.health = Health::Restored { next_return: now, returns_left: RETURNS };
        record.announcement = None;
        true
    }

    pub fn hold_announcement(&mut self, path: Path, announcement: HostLock) {
        if let Some(record) = self.record_mut(path) {
            record.announcement = Some(announcement);
        }
    }

    /// Takes the next thing that is due.
    pub fn take_due(&mut self, now: Duration) -> Option<Due> {
        while let Some(record) = self.paths.iter_mut().find(|record| record.due_at().is_some_and(|time| time <= now)) {
            match &mut record.health {
                Health::Suspect { probe, .. } | Health::Down { probe, .. } => {
                    *probe = Probe::DueAt(now + SHORTEST_PAUSE);
                    return Some(Due::Probe(record.graded.path));
                }
                Health::Restored { returns_left: 0, .. } => {
                    record.health = Health::Settling { until: now + ANNOUNCEMENT_LIFETIME };
                }
                Health::Restored { next_return, returns_left } => {
                    *next_return = now + SHORTEST_PAUSE;
                    *returns_left -= 1;
                    return Some(Due::Return(record.graded.path));
                }
                Health::Settling { .. } | Health::Up => {
                    record.health = Health::Up;
                    record.announcement = None;
                }
            }
        }
        None
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.paths.iter().filter_map(PathRecord::due_at).min()
    }

    pub fn probe_began(&mut self, path: Path, peer: PeerIndex) {
        if let Some(probe) = self.record_mut(path).and_then(|record| record.health.probe_mut()) {
            *probe = Probe::Awaited(peer);
        }
    }

    /// The peer's probes have been closed.
    pub fn forget_probes(&mut self, peer: PeerIndex, now: Duration) {
        self.searches.retain(|search| search.peer != peer);
        for record in &mut self.paths {
            if let Some(probe) = record.health.probe_mut()
                && matches!(*probe, Probe::Awaited(its) if its == peer)
            {
                *probe = Probe::DueAt(now + SHORTEST_PAUSE);
            }
        }
    }

    /// Nobody is left to probe a path that is down, or to move back to it.
    pub fn forget(&mut self, path: Path) {
        if let Some(record) = self.record_mut(path) {
            record.health = Health::Up;
            record.announcement = None;
        }
    }

    /// Notes what came of a probe, and gives the change that this calls for.
    ///
    /// The two sides may rank the paths differently, so only the one that `leads` goes back to a suspect that answers.
    pub fn probe_ended(&mut self, path: Path, has_answered: bool, leads: bool, now: Duration) -> Option<Change> {
        if let Health::Suspect { taken, .. } = self.record(path)?.health {
            self.record_mut(path)?.health = Health::Up;
            return (!has_answered || (leads && self.is_better(path, taken))).then_some(Change::Down { taken });
        }
        let record = self.record_mut(path)?;
        let Health::Down { answers_since, probe } = &mut record.health else { return None };
        *answers_since = has_answered.then(|| answers_since.unwrap_or(now));
        let since = answers_since.unwrap_or(record.failed_at);
        *probe = Probe::DueAt(now + ((now - since) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        let hold_down = FIRST_HOLD_DOWN * (1 << MOST_DOUBLINGS.min(record.failures - 1));
        (has_answered && now - since >= hold_down).then_some(Change::Up)
    }

    fn record(&self, path: Path) -> Option<&PathRecord> {
        self.paths.iter().find(|record| record.graded.path == path)
    }

    fn record_mut(&mut self, path: Path) -> Option<&mut PathRecord> {
        self.paths.iter_mut().find(|record| record.graded.path == path)
    }
}

impl PathRecord {
    fn due_at(&self) -> Option<Duration> {
        match (self.health, self.health.probe()) {
            (Health::Restored { next_return: time, .. } | Health::Settling { until: time }, _)
            | (_, Some(Probe::DueAt(time))) => Some(time),
            _ => None,
        }
    }
}

impl Health {
    fn probe(mut self) -> Option<Probe> {
        self.probe_mut().copied()
    }

    fn probe_mut(&mut self) -> Option<&mut Probe> {
        match self {
            Self::Suspect { probe, .. } | Self::Down { probe, .. } => Some(probe),
            Self::Up | Self::Restored { .. } | Self::Settling { .. } => None,
        }
    }
}

impl Search {
    pub fn new(peer: PeerIndex, silent: Path, paths: &[Path], now: Duration) -> Self {
        let answers = paths.iter().map(|&path| (path, None)).collect();
        Self { peer, silent, answers, second_chance: Some(now + SECOND_CHANCE_WITHIN), tried_at: now }
    }

    /// Takes in what came of a probe. False if that is to be repeated instead.
    pub fn take(&mut self, path: Path, answer: Answer, now: Duration) -> bool {
        if path == self.silent {
            self.tried_at = now;
            if answer == Answer::Unreached && self.second_chance.take().is_some_and(|until| now < until) {
                return false;
            }
        }
        if let Some((_, slot)) = self.answers.iter_mut().find(|(its, _)| *its == path) {
            *slot = Some(answer);
        }
        true
    }

    /// `None` while an answer that is still to come could change it.
    pub fn verdict(&self, now: Duration) -> Option<Verdict> {
        let (_, own) = self.answers.iter().find(|(path, _)| *path == self.silent)?;
        let is_stale = *own.as_ref()? == Answer::TimedOut && now - self.tried_at > TIMEOUT_LIFETIME;
        if *own == Some(Answer::Reached) || is_stale {
            return Some(Verdict::Stay);
        }
        let mut verdict = Verdict::Stay;
        for (path, answer) in &self.answers {
            match answer.as_ref()? {
                Answer::Reached => return Some(Verdict::MoveTo(*path)),
                Answer::Gone(why) => verdict = Verdict::Gone(why.clone()),
                Answer::Unreached | Answer::TimedOut => {}
            }
        }
        Some(verdict)
    }
}
