//! What a rank says of itself. It is also the format of `hawser status --json`.
//!
//! Every rank in it is a rank of the whole job, unless a field says otherwise. It holds no payload.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Ranks, json};

/// The most messages of each kind that a rank lists.
const LISTED_MESSAGES: usize = 16;
/// The most groups that a rank lists.
const LISTED_GROUPS: usize = 24;

json!(Query, Rank, Snapshot);

/// Asks a rank for its own state, and for those of some others.
#[derive(Debug, Serialize, Deserialize)]
pub struct Query {
    /// The others.
    pub ranks: Ranks,
    /// How long the asker will listen.
    pub milliseconds: u32,
    /// How much each is to say.
    pub detail: Detail,
}

/// How much a rank says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    /// No frames. It then touches no file system but `/proc`.
    #[default]
    WithoutStacks,
    /// Frames too. Finding the paths of their objects may block on a file system.
    WithStacks,
}

/// The ranks of a job at about one time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Tells the job from others.
    pub job: String,
    /// How its program uses Hawser.
    pub interface: Interface,
    /// False for processes that Hawser knows no job of. Their ranks are only their places in this list.
    pub has_ranks: bool,
    /// How long it took to hear from them all.
    pub seconds: f64,
    /// By rank.
    pub ranks: Vec<Rank>,
}

/// How a program uses Hawser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "each is a name")]
pub enum Interface {
    Mpi,
    #[default]
    Rust,
    C,
    Libfabric,
}

/// One process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rank {
    /// Its place in the job.
    pub rank: u32,
    /// The name of its host, or its address.
    pub host: String,
    /// Unknown for some that did not answer.
    pub pid: Option<u32>,
    /// What it is doing.
    pub state: State,
    /// Why it cannot be reached.
    pub failure: Option<String>,
    /// One for each thread that has waited for a while, longest first.
    pub waits: Vec<Wait>,
    /// Its receives that no message has matched, and what it has just probed for.
    pub receives: Vec<Message>,
    /// Its unfinished sends. Their tags and lengths are known only at their receivers.
    pub sends: Vec<Message>,
    /// Messages that it holds, and no receive has matched.
    pub unmatched: Vec<Message>,
    /// The groups on which it has made collective calls.
    pub groups: Vec<Group>,
    /// Its last few MPI calls, oldest first.
    pub recent_calls: Vec<String>,
    /// Whether data is coming in, or it awaits a connection or the answer to a one-sided operation.
    pub is_transferring: bool,
    /// Whether it has called `MPI_Finalize`.
    pub is_finalizing: bool,
    /// Where it did.
    pub finalized_in: Option<Frame>,
    /// How many of its threads do not wait for ever, and may yet make a call.
    pub free_threads: u32,
    /// The ranks to which its connections are broken or silent, and which it has not given up.
    pub cut_off_peers: Ranks,
    /// The ranks that it has seen close in good order.
    pub closed_peers: Ranks,
    /// In an MPI job, those that it has seen fail.
    pub lost_peers: Ranks,
    /// Its totals so far.
    pub counters: Counters,
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Nothing listens at its address.
    Dead,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// Its host does not answer.
    Unreachable,
    /// It does not answer, and nobody knows why.
    #[default]
    Silent,
    /// No rank that could pass the question on was at hand.
    Unasked,
    /// It has closed its endpoint, or is in `MPI_Finalize`.
    Finalized,
    /// It has not called Hawser lately, and uses a CPU.
    Computing,
    /// It has not called Hawser lately, and uses no CPU.
    Sleeping,
    /// It makes calls, and none of them waits for long.
    Running,
    /// It keeps asking whether something has completed, and nothing has.
    Polling,
    /// A thread of it is blocked in a call.
    Waiting,
}

/// One thread's blocking call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wait {
    /// Such as `MPI_Recv`. Other interfaces do not record it.
    pub call: Option<String>,
    /// Who carries it.
    pub kind: WaitKind,
    /// How long it has lasted.
    pub seconds: f64,
    /// The receives that it waits for.
    pub receives: Vec<Message>,
    /// The sends that it waits for.
    pub sends: Vec<Message>,
    /// The rank that it waits for in a call on a window, such as the one that holds a lock.
    pub peer: Option<u32>,
    /// The id of the group whose collective it waits for.
    pub group: Option<String>,
    /// That collective's number.
    pub number: Option<u64>,
    /// The program's frames, innermost first.
    pub stack: Vec<Frame>,
}

/// Who carries a blocking call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// Hawser, which sees all that could end it.
    #[default]
    Hawser,
    /// The program's MPI, and it lasts only until the other members have called it too, as `MPI_Comm_split` does.
    MpiConstructor,
    /// The program's MPI, which may be busy with a file or with another job.
    Mpi,
}

/// A message, or what a receive accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The other side. With no `peer_name` either, it is anyone.
    pub peer: Option<u32>,
    /// The other side, if it has no rank.
    pub peer_name: Option<String>,
    /// `None` for any tag, or for a message without one.
    pub tag: Option<u64>,
    /// The bits of the tag that a receive does not compare.
    pub ignore: u64,
    /// The id of its communicator.
    pub group: Option<String>,
    /// The length of one that has arrived.
    pub bytes: Option<u64>,
    /// The binding's number for the operation.
    #[serde(skip)]
    pub key: u64,
}

/// A communicator or group, as one member knows it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// The same at every member.
    pub id: String,
    /// Such as `MPI_COMM_WORLD`.
    pub name: String,
    /// Listed only by those that wait on it.
    pub members: Ranks,
    /// How many collective calls this member has begun on it.
    pub calls: u64,
    /// The last few of those, oldest first.
    pub recent: Vec<Call>,
}

/// What all members must agree on in a collective call.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    /// Such as `MPI_Bcast`.
    pub name: String,
    /// Its rank in the group.
    pub root: Option<u32>,
    /// Such as `MPI_SUM`.
    pub operation: Option<String>,
    /// The length of a reduction.
    pub bytes: Option<u64>,
}

/// A rank's totals. Only differences between two snapshots mean much.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    /// The time on its clock.
    pub seconds: f64,
    /// Its time in waits of 20 µs or more.
    pub waited_seconds: f64,
    /// The messages that it has sent.
    pub sent_messages: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// The messages that have reached it.
    pub received_messages: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Messages sent less those received, among the peers that are still there. A job's add up to those on their way.
    pub balance: i64,
    /// The CPU time of its threads that seem to wait for ever, but not in a call.
    pub parked_nanoseconds: u64,
}

/// A return address.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// The path of the program or library.
    pub object: String,
    /// The address as that was linked.
    pub address: u64,
    /// Filled in by the asker, where there are symbols.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in that.
    pub line: Option<u32>,
}

impl Snapshot {
    /// The snapshot of a job. A rank that is gone has finalized if some other saw it close.
    pub fn of_job(job: String, interface: Interface, seconds: f64, mut ranks: Vec<Rank>) -> Self {
        for gone in 0..ranks.len() {
            if ranks[gone].state == State::Dead && ranks.iter().any(|rank| rank.closed_peers.contains(gone as u32)) {
                ranks[gone].state = State::Finalized;
            }
        }
        Self { job, interface, has_ranks: true, seconds, ranks }
    }

    pub(crate) fn get(&self, rank: u32) -> Option<&Rank> {
        self.ranks.get(rank as usize)
    }
}

impl Interface {
    /// Its name in a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mpi => "MPI",
            Self::Rust => "Rust",
            Self::C => "C",
            Self::Libfabric => "libfabric",
        }
    }
}

impl State {
    /// Whether the rank did not answer for itself, and has not finalized.
    pub fn is_absent(self) -> bool {
        self <= Self::Unasked
    }

    /// One word for it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Rank {
    /// Cuts its lists to a size that can be sent, and keeps what bears on its waits.
    pub fn trim(&mut self) {
        let awaited: Vec<_> = self.waits.iter().flat_map(|wait| &wait.receives).take(LISTED_MESSAGES).collect();
        self.unmatched.sort_by_key(|held| !awaited.iter().any(|receive| receive.has_peer_of(held)));
        let ids = self.waits.iter().map(|wait| &wait.group).chain(awaited.iter().map(|receive| &receive.group));
        let ids: Vec<_> = ids.flatten().collect();
        self.groups.sort_by_key(|group| (!ids.contains(&&group.id), std::cmp::Reverse(group.calls)));
        self.groups.truncate(LISTED_GROUPS);
        self.message_lists().for_each(|messages| messages.truncate(LISTED_MESSAGES));
    }

    /// Its own, and those of its waits.
    pub fn message_lists(&mut self) -> impl Iterator<Item = &mut Vec<Message>> {
        let of_waits = self.waits.iter_mut().flat_map(|wait| [&mut wait.receives, &mut wait.sends]);
        of_waits.chain([&mut self.receives, &mut self.sends, &mut self.unmatched])
    }

    pub(crate) fn group(&self, id: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.id == id)
    }
}

impl Message {
    pub(crate) fn has_peer_of(&self, other: &Self) -> bool {
        self.peer == other.peer && self.peer_name == other.peer_name
    }

    pub(crate) fn is_from_anyone(&self) -> bool {
        self.peer.is_none() && self.peer_name.is_none()
    }
}

impl Group {
    /// The call with this number, counting from 1, if it is recent.
    pub fn call(&self, number: u64) -> Option<&Call> {
        self.recent.iter().rev().nth(self.calls.checked_sub(number)? as usize)
    }
}

/// Such as `exchange (halo.c:31)`, with as much of that as is known.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let last_part = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        match (&self.function, &self.file, self.line) {
            (Some(function), Some(file), Some(line)) => write!(f, "{function} ({}:{line})", last_part(file)),
            (Some(function), ..) => write!(f, "{function} ({})", last_part(&self.object)),
            (None, ..) => write!(f, "{}+{:#x}", last_part(&self.object), self.address),
        }
    }
}
