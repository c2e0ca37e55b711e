//! How ranks, and what they do, are put into words.

use crate::words::{count, duration, number};
use crate::{Interface, Message, Rank, Ranks, Snapshot, State, Wait, WaitKind};

/// The name of an MPI job's first communicator, which goes without saying for a message.
const WORLD: &str = "MPI_COMM_WORLD";

/// Names ranks in the terms of their job.
#[derive(Clone, Copy)]
pub(crate) struct Namer<'a>(pub &'a Snapshot);

/// Chooses the form of a verb.
pub(crate) fn verb<'a>(subjects: &Ranks, singular: &'a str, plural: &'a str) -> &'a str {
    if subjects.len() == 1 { singular } else { plural }
}

impl Namer<'_> {
    /// Such as `rank 1` or `ranks 0, 2-511`.
    pub fn short(self, ranks: &Ranks) -> String {
        if self.0.has_ranks {
            return format!("{} {ranks}", verb(ranks, "rank", "ranks"));
        }
        let pids: Ranks = ranks.iter().filter_map(|rank| self.0.get(rank)?.pid).collect();
        format!("{} {pids}", verb(&pids, "process", "processes"))
    }

    pub fn noun(self) -> &'static str {
        if self.0.has_ranks { "rank" } else { "process" }
    }

    pub fn one(self, rank: u32) -> String {
        self.short(&vec![rank].into())
    }

    /// The same, with where a single rank is.
    pub fn full(self, ranks: &Ranks) -> String {
        let short = self.short(ranks);
        match ranks.only().and_then(|rank| self.0.get(rank)) {
            Some(Rank { host, pid: Some(pid), .. }) if self.0.has_ranks => format!("{short} ({host}, pid {pid})"),
            Some(Rank { host, .. }) if !host.is_empty() => format!("{short} ({host})"),
            _ => short,
        }
    }

    /// A sentence without its full stop about ranks that are in the same `state`, and do not wait.
    pub fn state(self, ranks: &Ranks, state: State) -> String {
        let first = ranks.first().and_then(|rank| self.0.get(rank));
        let (is, has) = (verb(ranks, "is", "are"), verb(ranks, "has", "have"));
        let is_mpi = self.0.interface == Interface::Mpi;
        let library = if is_mpi { "MPI" } else { "Hawser" };
        let predicate = match state {
            State::Dead => format!("{has} died"),
            State::Stopped => format!("{is} stopped, by a signal or a debugger"),
            State::Unreachable => match first.and_then(|rank| rank.failure.as_ref()) {
                Some(failure) => format!("cannot be reached: {failure}"),
                None => "cannot be reached".into(),
            },
            State::Silent => format!("{} not answer, as happens when a process is stopped", verb(ranks, "does", "do")),
            State::Unasked => "can be asked only from a host where some rank answers".into(),
            State::Finalized if is_mpi => format!("{has} finalized"),
            State::Finalized => format!("{has} left the job"),
            State::Computing => format!("{is} computing, outside {library}"),
            State::Sleeping => format!("{is} computing or asleep outside {library}, and not on a CPU just now"),
            State::Running | State::Polling | State::Waiting => format!("{is} running, with no long wait"),
        };
        let is_on_one_host = ranks.iter().all(|rank| self.0.get(rank).map(|rank| &rank.host) == first.map(|r| &r.host));
        match first.filter(|first| !first.host.is_empty() && state.is_absent() && is_on_one_host && ranks.len() > 1) {
            Some(Rank { host, .. }) => format!("{} ({host}) {predicate}", self.short(ranks)),
            None => format!("{} {predicate}", self.full(ranks)),
        }
    }

    /// Such as ` in MPI_Allreduce number 3 on MPI_COMM_WORLD`. It is empty if the call is not known.
    pub fn call(self, rank: &Rank, wait: &Wait) -> String {
        let group = wait.group.as_ref().and_then(|id| rank.group(id));
        let collective = group.zip(wait.number).and_then(|(group, n)| Some((group, n, group.call(n)?)));
        let preposition = if rank.state == State::Polling { "with" } else { "in" };
        match (collective, &wait.call, group) {
            (Some((group, n, collective)), call, _) => {
                let outer = call.as_ref().filter(|call| **call != collective.name);
                let outer = outer.map(|call| format!("{call} on ")).unwrap_or_default();
                format!(" {preposition} {outer}{} number {} on {}", collective.name, number(n), group.name)
            }
            (None, Some(call), Some(group)) => format!(" {preposition} {call} on collectives of {}", group.name),
            (None, Some(call), None) if wait.kind != WaitKind::Hawser => {
                format!(" in {call}, which is left to the MPI")
            }
            (None, Some(call), None) => format!(" {preposition} {call}"),
            (None, None, _) => String::new(),
        }
    }

    /// Such as ` for tag 8 from rank 0`. It is empty if the call waits for no message.
    pub fn messages(self, rank: &Rank, wait: &Wait) -> String {
        let first = match (wait.receives.first(), wait.sends.first()) {
            (Some(receive), _) => {
                let tag = tag(receive).unwrap_or_else(|| "a message".into());
                format!(" for {tag} from {}{}", self.peer(receive), on_group(rank, receive))
            }
            (None, Some(send)) => format!(" for {} to receive its message", self.peer(send)),
            (None, None) => return String::new(),
        };
        match wait.receives.len() + wait.sends.len() - 1 {
            0 => first,
            others => format!("{first} and for {}", count(others, "other message")),
        }
    }

    /// Describes a `held` message by how it differs from what `receive` accepts.
    pub fn unmatched(self, rank: &Rank, held: &Message, receive: &Message) -> String {
        let tag = tag(held).unwrap_or_else(|| "no tag".into());
        let group = match held.group.as_ref().filter(|_| held.group != receive.group) {
            Some(id) => format!(" on {}", rank.group(id).map_or("another communicator", |group| &group.name)),
            None => String::new(),
        };
        format!("an unmatched message from {} with {tag}{group}", self.peer(held))
    }

    fn peer(self, message: &Message) -> String {
        match (message.peer, &message.peer_name) {
            (Some(rank), _) => self.one(rank),
            (None, Some(name)) => name.clone(),
            (None, None) if self.0.has_ranks => "any rank".into(),
            (None, None) => "any peer".into(),
        }
    }
}

fn tag(message: &Message) -> Option<String> {
    let tag = message.tag?;
    Some(match message.ignore {
        0 if tag <= u32::MAX.into() => format!("tag {tag}"),
        0 => format!("tag {tag:#x}"),
        ignore => format!("tag {tag:#x}, ignoring bits {ignore:#x},"),
    })
}

fn on_group(rank: &Rank, message: &Message) -> String {
    let group = message.group.as_ref().and_then(|id| rank.group(id)).filter(|group| group.name != WORLD);
    group.map(|group| format!(" on {}", group.name)).unwrap_or_default()
}

/// Such as `has waited 4 min`.
pub(crate) fn has_waited(rank: &Rank, wait: &Wait) -> String {
    if rank.state == State::Polling { "polls".into() } else { format!("has waited {}", duration(wait.seconds)) }
}
