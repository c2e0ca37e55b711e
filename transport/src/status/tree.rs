//! Passes a question down a tree of a job's ranks, and their answers up.
//!
//! A rank that is asked about some others splits them into *branches*, and asks the first rank of each about the rest.
//! It relays each answer as it comes. If a branch falls silent, its other ranks are split again, so that a stopped rank
//! hides none.
//!
//! Each edge is a connection of its own to the job's listener, and ends with the survey. So the pool and the channels
//! see nothing of it: a rank that cannot be reached fails no operation, and no counter or queue of the job's changes.

use std::collections::VecDeque;
use std::mem;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, CrId, EpId, Event, Head, Loan};
use dapl_core::{ConnectionEvent, DtoError};
use hawser_diagnosis::{Detail, Interface, Query, Rank, State};
use slab::Slab;

use super::own::{absent, stopped_neighbors};
use super::{Job, LIMIT, Survey};
use crate::pool::Pool;
use crate::types::EndpointId;

const FAN_OUT: usize = 16;
/// How often a rank tells its parent that it is still at work, and how long a parent waits for that.
const TICK: Duration = Duration::from_millis(80);
const PATIENCE: Duration = Duration::from_millis(250);
/// The time that each level leaves for its verdicts to reach the one above.
const MARGIN: Duration = Duration::from_millis(60);
/// Bounds on the descriptors and memory that asking takes from a rank.
const MOST_BRANCHES: usize = 256;
const MOST_SURVEYS: usize = 32;
const LONGEST_BODY: usize = 4 << 20;

/// The private data of a request. It is shorter than any introduction.
const GREETING: &[u8] = b"status1";

/// The first word of a head. None is that of a plain message. An answer's second word is the rank that it is about.
const QUERY: u64 = 0x7f01;
const ANSWER: u64 = 0x7f02;
const AT_WORK: u64 = 0x7f03;

/// The surveys that a domain has a part in.
#[derive(Default)]
pub(crate) struct Surveys {
    pub job: Option<Job>,
    /// Set once the domain can be asked from its host.
    pub interface: Option<Interface>,
    nodes: Slab<Node>,
    /// What has arrived in this pass, and cannot be acted on before its end.
    inbox: VecDeque<(Edge, Head, Vec<u8>)>,
    /// The heads of the messages whose bodies are still coming.
    landing: Vec<(Edge, Head)>,
    next_tick: Option<Duration>,
}

/// This rank's part in one survey.
struct Node {
    parent: Parent,
    detail: Detail,
    /// By rank. It is empty until the query has come.
    has_answered: Vec<bool>,
    branches: Vec<Branch>,
    deadline: Duration,
}

enum Parent {
    Rank(EpId),
    /// This rank is the root. An answer is empty until it has come.
    Asker {
        outcome: Sender<(Vec<Vec<u8>>, Duration)>,
        answers: Vec<Vec<u8>>,
        missing: usize,
    },
}

struct Branch {
    /// `None` once it has ended.
    ep: Option<EpId>,
    first: u32,
    /// The ranks that are left to `first`.
    others: Vec<u32>,
    heard_at: Duration,
    /// Whether, at the last tick, its host had yet to take the connection.
    awaits_host: bool,
}

/// One connection of a node: to a branch, or with none, to its parent.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Edge {
    node: usize,
    branch: Option<usize>,
}

impl Edge {
    const MARK: u64 = 1 << 63;

    /// It has the highest bit, which no peer's has, and nothing in the half that holds a peer's index.
    fn context(self) -> u64 {
        Self::MARK | (self.node as u64) << 54 | self.branch.map_or(0, |branch| branch as u64 + 1) << 32
    }

    fn of(context: u64) -> Self {
        let branch = (context >> 32) as usize % (1 << 22);
        Self { node: ((context & !Self::MARK) >> 54) as usize, branch: branch.checked_sub(1) }
    }
}

/// What a node needs of its domain.
struct Site<'a> {
    adapter: &'a mut Adapter,
    pool: &'a Pool,
    job: &'a Job,
    node: usize,
}

fn send(adapter: &mut Adapter, ep: EpId, head: Head, body: &[u8]) {
    Buffer::with_slice(body, |body| adapter.inject(ep, head, body));
}

impl Surveys {
    /// Whether the connection with this context is a survey's.
    #[inline(always)]
    pub fn owns(context: u64) -> bool {
        context & Edge::MARK != 0
    }

    /// Whether an event is for [`handle`](Self::handle).
    #[inline]
    pub fn takes(event: &Event) -> bool {
        match event {
            Event::Request { private_data, .. } => private_data == GREETING,
            Event::Connection { context, .. } | Event::Draining { context, .. } => Self::owns(*context),
            _ => false,
        }
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.inbox.is_empty()
    }

    /// Asks every rank of the job. `own` is this one's answer.
    pub fn start(&mut self, adapter: &mut Adapter, pool: &Pool, detail: Detail, own: Rank) -> Survey {
        let (sender, outcome) = mpsc::channel();
        let id = self.job.as_ref().map(|job| job.id.clone());
        let survey = Survey { job: id, interface: self.interface.unwrap_or_default(), outcome };
        let Some(size) = self.job.as_ref().map(|job| job.members.len()) else {
            // The receiver is still here.
            let _ = sender.send((vec![own.to_json()], Duration::ZERO));
            return survey;
        };
        if self.nodes.len() < 2 * MOST_SURVEYS {
            let node = self
                .add_node(adapter, Parent::Asker { outcome: sender, answers: vec![Vec::new(); size], missing: size });
            self.begin(adapter, pool, node, (0..size as u32).collect(), detail, own);
        }
        survey
    }

    fn add_node(&mut self, adapter: &mut Adapter, parent: Parent) -> usize {
        if self.next_tick.is_none() {
            self.schedule_tick(adapter);
        }
        self.nodes.insert(Node {
            parent,
            detail: Detail::default(),
            has_answered: Vec::new(),
            branches: Vec::new(),
            deadline: adapter.now() + LIMIT,
        })
    }

    fn schedule_tick(&mut self, adapter: &mut Adapter) {
        let time = adapter.now() + TICK;
        self.next_tick = Some(time);
        adapter.wake_at(time);
    }

    /// Gives a node its turn, and ends it if it has no more to do.
    fn visit(&mut self, adapter: &mut Adapter, pool: &Pool, key: usize, work: impl FnOnce(&mut Node, &mut Site<'_>)) {
        let (Some(job), Some(node)) = (&self.job, self.nodes.get_mut(key)) else { return };
        let mut site = Site { adapter, pool, job, node: key };
        work(node, &mut site);
        let is_over = match node.parent {
            Parent::Asker { missing, .. } => missing == 0 || site.adapter.now() >= node.deadline,
            // Its parent ends it, unless that is stopped. Closing sooner could lose answers.
            Parent::Rank(_) => site.adapter.now() >= node.deadline + PATIENCE,
        };
        if is_over {
            node.report(&site);
            self.end(adapter, key);
        }
    }

    fn begin(&mut self, adapter: &mut Adapter, pool: &Pool, key: usize, ranks: Vec<u32>, detail: Detail, own: Rank) {
        let interface = self.interface;
        self.visit(adapter, pool, key, |node, site| {
            node.detail = detail;
            node.has_answered = vec![false; site.job.members.len()];
            // Its own answer comes last, since a parent hangs up on that.
            for neighbor in interface.map(|it| stopped_neighbors(pool, it, site.job)).unwrap_or_default() {
                node.relay(site, neighbor.rank, neighbor.to_json());
            }
            node.relay(site, site.job.rank, own.to_json());
            node.delegate(site, ranks);
        });
    }

    fn end(&mut self, adapter: &mut Adapter, key: usize) {
        let Some(node) = self.nodes.try_remove(key) else { return };
        let parent = if let Parent::Rank(ep) = node.parent { Some(ep) } else { None };
        node.branches.iter().filter_map(|branch| branch.ep).chain(parent).for_each(|ep| adapter.free_ep(ep));
        self.inbox.retain(|(edge, ..)| edge.node != key);
        self.landing.retain(|(edge, _)| edge.node != key);
    }

    /// An endpoint is being freed. If it is the job's, every survey ends.
    pub fn leave(&mut self, adapter: &mut Adapter, endpoint: EndpointId) {
        if self.job.take_if(|job| job.endpoint == endpoint).is_some() {
            self.keys().into_iter().for_each(|key| self.end(adapter, key));
        }
    }

    #[cfg(feature = "sim")]
    pub fn connections(&self) -> usize {
        let branches = self.nodes.iter().flat_map(|(_, node)| &node.branches);
        self.nodes.len() + branches.filter(|branch| branch.ep.is_some()).count()
    }

    fn keys(&self) -> Vec<usize> {
        self.nodes.iter().map(|(key, _)| key).collect()
    }

    #[cold]
    pub fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        match body.whole() {
            _ if body.len() > LONGEST_BODY => return Err(DtoError::BadResponse),
            Some(whole) => self.inbox.push_back((Edge::of(context), *head, whole.to_boxed().into())),
            None => {
                self.landing.push((Edge::of(context), *head));
                body.land_in(vec![0; body.len()].into_boxed_slice().into());
            }
        }
        Ok(())
    }

    #[cold]
    pub fn landed(&mut self, context: u64, body: Buffer) {
        if let Some((edge, head)) = self.landing.extract_if(.., |(edge, _)| *edge == Edge::of(context)).next() {
            self.inbox.push_back((edge, head, body.into_owned().unwrap_or_default().into()));
        }
    }

    /// Acts on what has arrived. `describe` gives this rank's own answer.
    #[cold]
    pub fn advance(&mut self, adapter: &mut Adapter, pool: &Pool, describe: &mut dyn FnMut(&Adapter, Detail) -> Rank) {
        while let Some((Edge { node: key, branch }, [kind, rank, _], body)) = self.inbox.pop_front() {
            if let Some(branch) = branch {
                let answer = u32::try_from(rank).ok().filter(|_| kind == ANSWER).map(|rank| (rank, body));
                self.visit(adapter, pool, key, |node, site| node.hear(site, branch, answer));
            } else if let (QUERY, Some(query), Some(job), Some(node)) =
                (kind, Query::from_json(&body), &self.job, self.nodes.get_mut(key))
                && node.has_answered.is_empty()
            {
                node.deadline = adapter.now() + LIMIT.min(Duration::from_millis(query.milliseconds.into()));
                let ranks = query.ranks.iter().take(job.members.len()).collect();
                let own = describe(adapter, query.detail);
                self.begin(adapter, pool, key, ranks, query.detail, own);
            }
        }
    }

    #[cold]
    pub fn handle(&mut self, adapter: &mut Adapter, pool: &Pool, event: Event) {
        match event {
            Event::Request { context, cr, .. } => self.answer_request(adapter, context, cr),
            Event::Connection { context, event, .. } => match (Edge::of(context), event) {
                (Edge { branch: None, .. }, ConnectionEvent::Established(_)) => {}
                (Edge { node, branch: None }, _) => self.end(adapter, node),
                (Edge { node, branch: Some(branch) }, event) => {
                    self.visit(adapter, pool, node, |node, site| node.connection_changed(site, branch, event));
                }
            },
            _ => {}
        }
    }

    /// The caller has proved that it holds the endpoint's address, so it is of the job.
    fn answer_request(&mut self, adapter: &mut Adapter, endpoint: u64, cr: CrId) {
        let is_jobs = self.job.as_ref().is_some_and(|job| u64::from(job.endpoint.index) == endpoint);
        if is_jobs && self.nodes.len() < MOST_SURVEYS {
            let ep = adapter.create_ep(Edge { node: self.nodes.vacant_key(), branch: None }.context(), 0);
            adapter.trust_peer(ep);
            if adapter.accept(cr, ep, &[]).is_ok() {
                self.add_node(adapter, Parent::Rank(ep));
                return;
            }
            adapter.free_ep(ep);
        }
        if adapter.reject(cr, &[]).is_err() {
            adapter.refuse(cr, "it cannot be asked now");
        }
    }

    /// A timer of the adapter's has expired.
    pub fn expire(&mut self, adapter: &mut Adapter, pool: &Pool) {
        if self.next_tick.take_if(|time| *time <= adapter.now()).is_none() {
            return;
        }
        for key in self.keys() {
            self.visit(adapter, pool, key, Node::tick);
        }
        if !self.nodes.is_empty() {
            self.schedule_tick(adapter);
        }
    }
}

impl Node {
    fn is_missing(&self, rank: u32) -> bool {
        self.has_answered.get(rank as usize) == Some(&false)
    }

    /// Passes an answer up, unless there has been one for that rank.
    fn relay(&mut self, site: &mut Site<'_>, rank: u32, answer: Vec<u8>) {
        if !self.is_missing(rank) {
            return;
        }
        self.has_answered[rank as usize] = true;
        match &mut self.parent {
            Parent::Rank(ep) => send(site.adapter, *ep, [ANSWER, rank.into(), 0], &answer),
            Parent::Asker { answers, missing, .. } => {
                answers[rank as usize] = answer;
                *missing -= 1;
            }
        }
    }

    /// Gives the asker what the root has heard.
    fn report(&mut self, site: &Site<'_>) {
        let Parent::Asker { outcome, answers, .. } = &mut self.parent else { return };
        for (rank, answer) in (0..).zip(answers.iter_mut()).filter(|(_, answer)| answer.is_empty()) {
            *answer = absent(site.pool, site.job, rank, State::Silent).to_json();
        }
        // An asker that has left needs no answer.
        let _ = outcome.send((mem::take(answers), site.adapter.now() + LIMIT - self.deadline));
    }

    fn time_left(&self, site: &Site<'_>) -> Duration {
        self.deadline.saturating_sub(site.adapter.now() + MARGIN)
    }

    /// Splits those of `ranks` that have not answered into new branches.
    fn delegate(&mut self, site: &mut Site<'_>, mut ranks: Vec<u32>) {
        ranks.retain(|&rank| self.is_missing(rank));
        let open = self.branches.iter().filter(|branch| branch.ep.is_some()).count();
        let branches = FAN_OUT.min(MOST_BRANCHES.saturating_sub(open));
        if ranks.is_empty() || branches == 0 || self.time_left(site).is_zero() {
            return;
        }
        for part in ranks.chunks(ranks.len().div_ceil(branches)) {
            let Some(address) = site.pool.address_of(site.job.members[part[0] as usize].index) else { continue };
            let index = self.branches.len();
            let ep = site.adapter.create_ep(Edge { node: site.node, branch: Some(index) }.context(), 0);
            site.adapter.trust_peer(ep);
            let heard_at = site.adapter.now();
            self.branches.push(Branch {
                ep: Some(ep),
                first: part[0],
                others: part[1..].to_vec(),
                heard_at,
                awaits_host: false,
            });
            if site.adapter.connect(ep, address.target(), GREETING, Some(self.time_left(site))).is_err() {
                // The fault is this rank's own. The next tick tries the others.
                self.hang_up(site, index);
            }
        }
    }

    fn hang_up(&mut self, site: &mut Site<'_>, branch: usize) {
        if let Some(ep) = self.branches[branch].ep.take() {
            site.adapter.free_ep(ep);
        }
    }

    /// Asks the rest of a branch by other ways.
    fn take_over(&mut self, site: &mut Site<'_>, branch: usize) {
        let others = mem::take(&mut self.branches[branch].others);
        self.delegate(site, others);
    }

    /// A branch has sent an answer, or has said that it is at work.
    fn hear(&mut self, site: &mut Site<'_>, index: usize, answer: Option<(u32, Vec<u8>)>) {
        if let Some((rank, answer)) = answer {
            self.relay(site, rank, answer);
        }
        let Some(branch) = self.branches.get_mut(index) else { return };
        branch.heard_at = site.adapter.now();
        while branch.others.pop_if(|rank| self.has_answered[*rank as usize]).is_some() {}
        if branch.others.is_empty() && self.has_answered[branch.first as usize] {
            self.hang_up(site, index);
        }
    }

    fn connection_changed(&mut self, site: &mut Site<'_>, index: usize, event: ConnectionEvent) {
        let milliseconds = self.time_left(site).as_millis() as u32;
        let Some(Branch { ep: Some(ep), first, others, heard_at, awaits_host }) = self.branches.get_mut(index) else {
            return;
        };
        let (state, failure) = match event {
            ConnectionEvent::Established(_) => {
                *heard_at = site.adapter.now();
                let query = Query { ranks: others.clone().into(), milliseconds, detail: self.detail };
                return send(site.adapter, *ep, [QUERY, 0, 0], &query.to_json());
            }
            ConnectionEvent::NonPeerRejected(_) | ConnectionEvent::Broken(..) => (State::Dead, None),
            ConnectionEvent::Unreachable(why) => (State::Unreachable, Some(why)),
            ConnectionEvent::TimedOut if *awaits_host => (State::Unreachable, Some("its host does not answer".into())),
            ConnectionEvent::Disconnected => (State::Finalized, None),
            _ => (State::Silent, None),
        };
        let first = *first;
        self.relay(site, first, Rank { failure, ..absent(site.pool, site.job, first, state) }.to_json());
        self.hang_up(site, index);
        self.take_over(site, index);
    }

    fn tick(&mut self, site: &mut Site<'_>) {
        if let (Parent::Rank(ep), false) = (&self.parent, self.has_answered.is_empty()) {
            send(site.adapter, *ep, [AT_WORK, 0, 0], &[]);
        }
        for index in 0..self.branches.len() {
            let branch = &mut self.branches[index];
            branch.awaits_host = branch.ep.is_some_and(|ep| site.adapter.awaits_host(ep));
            if branch.ep.is_none() || site.adapter.now() >= branch.heard_at + PATIENCE {
                self.take_over(site, index);
            }
        }
    }
}
