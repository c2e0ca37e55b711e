//! From the states of a job's ranks to sentences: the cause first, and then the ranks in groups.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::graph::{Awaited, Graph};
use crate::sentences::{Namer, has_waited, verb};
use crate::words::{capitalized, count, duration, printable};
use crate::{Frame, Message, Mismatch, Rank, Ranks, Snapshot, State, Wait};

/// With a line of detail for each, so many fit a screen of 24 lines.
const MOST_LINES: usize = 10;
/// The most ranks of a cycle that are written out.
const SHOWN_STEPS: usize = 6;

/// Why a job is not moving, and what each rank is doing.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// What the first line is about.
    pub cause: Cause,
    /// Each rank is in at least one.
    pub lines: Vec<Line>,
}

/// What holds a job up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A rank has died.
    Dead,
    /// A rank is stopped.
    Stopped,
    /// A rank's host does not answer.
    Unreachable,
    /// A rank does not answer.
    Silent,
    /// Two ranks answer, and cannot reach each other.
    CutOff,
    /// The members of a group made different collective calls.
    Mismatch,
    /// A rank waits for one message, and was sent another.
    UnmatchedMessage,
    /// A rank that others wait for has finalized.
    Finalized,
    /// Ranks wait for each other.
    Cycle,
    /// Ranks wait for one that is busy elsewhere.
    Computing,
    /// Every rank waits, and for whom cannot be told.
    AllWaiting,
    /// Nothing is known to be wrong.
    None,
}

/// A sentence about some ranks.
#[derive(Debug, Serialize)]
pub struct Line {
    /// Whom it is about.
    pub ranks: Ranks,
    /// The sentence.
    pub text: String,
    /// Such as where in the program they are.
    pub detail: Option<String>,
}

/// One wait of one rank, or with none, the rank.
#[derive(Clone, Copy)]
struct Subject<'a> {
    rank: &'a Rank,
    wait: Option<(&'a Wait, Awaited)>,
}

struct Writer<'a> {
    snapshot: &'a Snapshot,
    namer: Namer<'a>,
    graph: Graph<'a>,
    lines: Vec<Line>,
    /// The ranks that the cause is about.
    culprits: Ranks,
    /// By rank, whether a line has said what it is doing.
    is_told: Vec<bool>,
}

impl Diagnosis {
    /// Explains a snapshot.
    pub fn of(snapshot: &Snapshot) -> Self {
        let mut writer = Writer {
            snapshot,
            namer: Namer(snapshot),
            graph: Graph::new(snapshot),
            lines: Vec::new(),
            culprits: Ranks::default(),
            is_told: vec![false; snapshot.ranks.len()],
        };
        let cause = writer.write_cause();
        writer.write_the_rest();
        Self { cause, lines: writer.lines }
    }

    /// It and its snapshot, as one JSON object.
    pub fn to_json(&self, snapshot: &Snapshot) -> Vec<u8> {
        #[derive(Serialize)]
        struct Both<'a> {
            #[serde(flatten)]
            diagnosis: &'a Diagnosis,
            #[serde(flatten)]
            snapshot: &'a Snapshot,
        }
        serde_json::to_vec(&Both { diagnosis: self, snapshot }).expect("every key is a string")
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Line { text, detail, .. } in &self.lines {
            writeln!(f, "{text}")?;
            if let Some(detail) = detail {
                writeln!(f, "    {detail}")?;
            }
        }
        Ok(())
    }
}

/// A message that a rank holds, and that `wait` was probably meant to take. Gives the receive too.
fn near_miss<'a>(rank: &'a Rank, wait: &'a Wait) -> Option<(&'a Message, &'a Message)> {
    let pairs = || wait.receives.iter().flat_map(|receive| rank.unmatched.iter().map(move |held| (held, receive)));
    pairs()
        .find(|(held, receive)| receive.is_from_anyone() || receive.has_peer_of(held))
        .or_else(|| pairs().find(|(held, receive)| held.tag == receive.tag && held.group == receive.group))
}

impl<'a> Writer<'a> {
    fn those(&self, is_wanted: impl Fn(&Rank) -> bool) -> Ranks {
        (0..).zip(&self.snapshot.ranks).filter(|(_, rank)| is_wanted(rank)).map(|(index, _)| index).collect()
    }

    fn add(&mut self, ranks: Ranks, sentence: &str, detail: Option<String>) {
        let text = printable(&capitalized(sentence)) + ".";
        self.lines.push(Line { ranks, text, detail: detail.as_deref().map(printable) });
    }

    fn write_cause(&mut self) -> Cause {
        let finders = [
            Self::absent,
            Self::cut_off,
            Self::mismatch,
            Self::unmatched,
            Self::finalized,
            Self::cycle,
            Self::busy,
            Self::all_waiting,
        ];
        finders.iter().find_map(|find| find(self)).unwrap_or(Cause::None)
    }

    /// Makes `culprits` the cause, if there are any, and says what they are doing.
    fn blame(&mut self, culprits: Ranks, cause: Cause) -> Option<Cause> {
        if culprits.is_empty() {
            return None;
        }
        self.write_groups(self.group(&culprits), MOST_LINES / 2);
        self.culprits = culprits;
        Some(cause)
    }

    fn absent(&mut self) -> Option<Cause> {
        let cause = match self.snapshot.ranks.iter().map(|rank| rank.state).min()? {
            State::Dead => Cause::Dead,
            State::Stopped => Cause::Stopped,
            State::Unreachable => Cause::Unreachable,
            State::Silent => Cause::Silent,
            _ => return None,
        };
        self.blame(self.those(|rank| rank.state.is_absent()), cause)
    }

    fn cut_off(&mut self) -> Option<Cause> {
        let all = self.those(|rank| !rank.cut_off_peers.is_empty());
        let first = self.snapshot.get(all.first()?)?;
        let (name, peers) = (self.namer.full(&vec![first.rank].into()), self.namer.full(&first.cut_off_peers));
        let detail = (all.len() > 1).then(|| format!("{} have lost connections", self.namer.short(&all)));
        self.add(all, &format!("{name} is cut off from {peers}, and is trying to connect again"), detail);
        Some(Cause::CutOff)
    }

    fn mismatch(&mut self) -> Option<Cause> {
        // MPI lets some differences pass, so they are blamed only where they may be holding a rank up.
        let stuck = self.snapshot.ranks.iter().filter(|rank| self.graph.is_stuck(rank.rank));
        let waits = stuck.flat_map(|rank| &rank.waits);
        let mut groups: Vec<_> = waits.filter_map(|wait| wait.group.as_ref()).collect();
        groups.sort_unstable();
        groups.dedup();
        let Mismatch { odd, sentence } = groups.into_iter().find_map(|id| Mismatch::find(self.snapshot, id))?;
        self.add(odd.clone(), &sentence, None);
        self.blame(odd, Cause::Mismatch)
    }

    fn unmatched(&mut self) -> Option<Cause> {
        let is_missed = |(held, receive): (&Message, &Message)| receive.is_from_anyone() || receive.has_peer_of(held);
        let culprits = self.those(|rank| {
            self.graph.is_stuck(rank.rank) && rank.waits.iter().any(|wait| near_miss(rank, wait).is_some_and(is_missed))
        });
        self.blame(culprits, Cause::UnmatchedMessage)
    }

    fn finalized(&mut self) -> Option<Cause> {
        let awaited = self.graph.all_awaited();
        let is_hopeless = self.is_all_stuck() && self.graph.cycle().is_none();
        let culprits =
            self.those(|rank| rank.state == State::Finalized && (is_hopeless || awaited.contains(rank.rank)));
        self.blame(culprits, Cause::Finalized)
    }

    fn cycle(&mut self) -> Option<Cause> {
        let cycle = self.graph.cycle()?;
        let ranks = Ranks::from(cycle.clone());
        let label = |&rank: &u32| self.namer.one(rank).rsplit(' ').next().unwrap_or_default().to_owned();
        let mut steps: Vec<_> = cycle.iter().take(SHOWN_STEPS).map(label).collect();
        steps.extend((cycle.len() > SHOWN_STEPS).then(|| "...".into()));
        steps.push(label(&cycle[0]));
        let mut sentence = match ranks.only() {
            Some(_) => format!("{} waits for itself", self.namer.full(&ranks)),
            None => format!("{} wait for each other in a cycle: {}", self.namer.short(&ranks), steps.join(" -> ")),
        };
        if cycle.iter().any(|&rank| self.snapshot.ranks[rank as usize].state == State::Polling) {
            sentence += ", unless one that polls has other work";
        }
        self.add(ranks.clone(), &sentence, None);
        // Ranks outside the cycle often wait in the same call as one inside.
        let mut groups = self.group(&self.those(|_| true));
        groups.retain(|group| group.iter().any(|subject| ranks.contains(subject.rank.rank)));
        self.write_groups(groups, MOST_LINES / 2);
        Some(Cause::Cycle)
    }

    fn busy(&mut self) -> Option<Cause> {
        let awaited = self.graph.all_awaited();
        let is_away = |rank: &Rank| matches!(rank.state, State::Computing | State::Sleeping);
        let mut culprits = self.those(|rank| is_away(rank) && awaited.contains(rank.rank));
        if culprits.is_empty() && !self.those(|rank| self.graph.awaited_by(rank.rank) == [Awaited::Anyone]).is_empty() {
            culprits = self.those(is_away);
        }
        self.blame(culprits, Cause::Computing)
    }

    fn all_waiting(&mut self) -> Option<Cause> {
        let everyone = self.those(|rank| rank.state == State::Waiting);
        if !self.is_all_stuck() || everyone.len() < self.snapshot.ranks.len() {
            return None;
        }
        if self.group(&everyone).len() > 1 {
            self.add(everyone, &format!("every {} is waiting", self.namer.noun()), None);
        }
        Some(Cause::AllWaiting)
    }

    fn is_all_stuck(&self) -> bool {
        let ranks = &self.snapshot.ranks;
        ranks.iter().all(|rank| self.graph.is_stuck(rank.rank)) && ranks.iter().any(|rank| !rank.waits.is_empty())
    }

    fn write_the_rest(&mut self) {
        let untold = |writer: &Self| writer.those(|rank| writer.is_told.get(rank.rank as usize) == Some(&false));
        self.write_groups(self.group(&untold(self)), (MOST_LINES - 1).saturating_sub(self.lines.len()));
        let rest = untold(self);
        if !rest.is_empty() {
            let sentence = format!("{} {} in other states", self.namer.short(&rest), verb(&rest, "is", "are"));
            self.add(rest, &sentence, Some("hawser status --rank N shows one, and --json all".into()));
        }
    }

    /// Puts together those of `ranks` that are in one state, call and place.
    fn group(&self, ranks: &Ranks) -> Vec<Vec<Subject<'a>>> {
        let mut groups = BTreeMap::<(State, String, Option<&Frame>), Vec<Subject<'a>>>::new();
        for rank in ranks.iter().filter_map(|rank| self.snapshot.get(rank)) {
            if rank.waits.is_empty() {
                let key = (rank.state, String::new(), rank.finalized_in.as_ref());
                groups.entry(key).or_default().push(Subject { rank, wait: None });
            }
            for (wait, &awaited) in rank.waits.iter().zip(self.graph.awaited_by(rank.rank)) {
                let key = (rank.state, self.namer.call(rank, wait), wait.stack.first());
                groups.entry(key).or_default().push(Subject { rank, wait: Some((wait, awaited)) });
            }
        }
        groups.into_values().collect()
    }

    /// Writes a line for each, up to `most`.
    fn write_groups(&mut self, mut groups: Vec<Vec<Subject<'a>>>, most: usize) {
        // The few that differ from the many say most.
        groups.sort_by_key(|group| (group[0].rank.state, group.len(), group[0].rank.rank));
        if groups.len() > most && most > 0 {
            let largest = (0..groups.len()).max_by_key(|&index| groups[index].len()).unwrap_or(0);
            groups.swap(largest, largest.min(most - 1));
        }
        for group in groups.iter().take(most) {
            self.write_group(group);
        }
    }

    fn write_group(&mut self, group: &[Subject<'a>]) {
        let ranks: Ranks = group.iter().map(|subject| subject.rank.rank).collect();
        for rank in ranks.iter() {
            self.is_told[rank as usize] = true;
        }
        let first = group[0].rank;
        let Some((wait, _)) = group[0].wait else {
            let detail = self.whereabouts(group);
            let sentence = self.namer.state(&ranks, first.state);
            return self.add(ranks, &sentence, detail);
        };
        let (sentence, tells_time) = self.describe_waits(&ranks, group, wait);
        let shortest =
            group.iter().filter_map(|subject| subject.wait).map(|(wait, _)| wait.seconds).fold(wait.seconds, f64::min);
        let mut details = Vec::new();
        details.extend((!tells_time && first.state == State::Waiting).then(|| format!("for {}", duration(shortest))));
        details.extend(wait.stack.first().map(|frame| format!("in {frame}")));
        if group.iter().all(|subject| subject.rank.free_threads > 0) {
            details.push(format!("beside {} that may make calls", count(first.free_threads as usize, "thread")));
        }
        self.add(ranks, &sentence, Some(details.join(", ")).filter(|detail| !detail.is_empty()));
    }

    /// What is known of where ranks are that do not wait.
    fn whereabouts(&self, group: &[Subject<'a>]) -> Option<String> {
        let first = group[0].rank;
        if first.state == State::Finalized {
            return first.finalized_in.as_ref().map(|frame| format!("in {frame}"));
        }
        let last = first.recent_calls.last()?;
        let is_shared = group.iter().all(|subject| subject.rank.recent_calls.last() == Some(last));
        // It may be polling, too seldom for that to show.
        let receives = Wait { receives: first.receives.clone(), ..Wait::default() };
        let expected = Some(self.namer.messages(first, &receives)).filter(|text| group.len() == 1 && !text.is_empty());
        is_shared
            .then(|| format!("after {last}{}", expected.map(|text| format!(", looking{text}")).unwrap_or_default()))
    }

    /// The sentence about waits in one call, of which `wait` is the first, and whether it says how long they have lasted.
    fn describe_waits(&self, ranks: &Ranks, group: &[Subject<'a>], wait: &Wait) -> (String, bool) {
        let first = group[0].rank;
        let (subject, call) = (self.namer.full(ranks), self.namer.call(first, wait));
        let messages = self.namer.messages(first, wait);
        let held = near_miss(first, wait).map(|(held, receive)| self.namer.unmatched(first, held, receive));
        let holds = |joint: &str| held.as_ref().map(|message| format!(", {joint} holds {message}")).unwrap_or_default();
        if ranks.len() == 1 && !messages.is_empty() {
            return (format!("{subject} {}{call}{messages}{}", has_waited(first, wait), holds("and")), true);
        }
        let waits =
            if first.state == State::Polling { verb(ranks, "polls", "poll") } else { verb(ranks, "waits", "wait") };
        let is_alike =
            |other: &Subject<'_>| other.wait.is_some_and(|(its, _)| self.namer.messages(other.rank, its) == messages);
        let sentence = if !group.iter().all(is_alike) {
            format!("{subject} {waits}{call} ({}{messages}{})", self.namer.one(first.rank), holds("while it"))
        } else if !messages.is_empty() {
            format!("{subject} {waits}{call}{messages}{}", holds("and the first"))
        } else {
            format!("{subject} {waits}{}{call}", self.for_whom(group))
        };
        (sentence, false)
    }

    /// Such as ` for it`. It is empty unless all wait for the same ranks.
    fn for_whom(&self, group: &[Subject<'a>]) -> String {
        let awaited = |subject: &Subject<'_>| subject.wait.map(|(_, awaited)| awaited);
        let common = awaited(&group[0]).filter(|first| group.iter().all(|other| awaited(other) == Some(*first)));
        match common.and_then(|awaited| self.graph.ranks(awaited)) {
            Some(ranks) if *ranks == self.culprits => format!(" for {}", verb(ranks, "it", "them")),
            Some(ranks) => format!(" for {}", self.namer.short(ranks)),
            None => String::new(),
        }
    }
}
