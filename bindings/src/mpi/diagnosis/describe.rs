//! Puts a rank's answer in MPI's terms. It runs on any thread, under the domain's lock, and so may not call MPI.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hawser_diagnosis::{Call, Group, Message, Rank, State, Wait, words};
use hawser_transport::Peer;
use hawser_transport::raw::Inquiry;

use super::{Caller, FINALIZED, HAS_CALLBACKS_LEFT, POLLER, STAGE, calls, record, threads};
use crate::mpi::abi::Handle;
use crate::mpi::request::{Pending, Requests};
use crate::mpi::status::Origin;
use crate::mpi::{communicator, job, window};

/// The program's frames that a wait shows.
const FRAMES: usize = 6;
/// A shorter time in the host, in seconds, is no wait yet.
const LONG: f64 = 0.02;

/// What is needed of a communicator or a window besides its place among the rank's groups.
struct Known {
    /// Only a communicator has these. The context is in hexadecimal, as the transport gives it.
    handle: Option<Handle>,
    context: Option<String>,
    members: Arc<[Peer]>,
    is_in_collective: bool,
}

struct Describer<'a> {
    requests: &'a Requests,
    inquiry: &'a Inquiry<'a>,
    groups: Vec<Known>,
    pending: HashMap<u64, Pending>,
}

pub fn describe(requests: &Requests, rank: &mut Rank, inquiry: &Inquiry<'_>) {
    // The vote may not have ended here.
    if job::running().is_none() {
        return;
    }
    let mut describer = Describer { requests, inquiry, groups: Vec::new(), pending: requests.pending() };
    rank.lost_peers = requests.lost_peers().filter_map(inquiry.rank_of).collect();
    describer.add_groups(rank);
    describer.translate_messages(rank);

    let callers = Caller::all();
    let first = callers.iter().min_by_key(|caller| (caller.thread() != std::process::id(), caller.thread()));
    rank.recent_calls = first.into_iter().flat_map(|caller| caller.recent_calls()).map(String::from).collect();
    rank.recent_calls.reverse();
    if rank.waits.is_empty()
        && rank.recent_calls.last().is_some_and(|call| call == "MPI_Iprobe" || call == "MPI_Improbe")
    {
        rank.receives.splice(..0, describer.probed(&rank.groups));
    }

    let mut blocked = inquiry.threads.to_vec();
    for (index, mut wait) in std::mem::take(&mut rank.waits).into_iter().enumerate() {
        // A thread that polls is not listed.
        let thread = inquiry.threads.get(index).copied().unwrap_or_else(|| POLLER.load(Relaxed));
        if let Some(caller) = callers.iter().find(|caller| caller.thread() == thread) {
            wait.call = caller.recent_calls().next().map(String::from);
            if rank.state == State::Polling {
                wait.stack = (inquiry.frames)(&caller.stack());
            }
        }
        describer.find_awaited(rank, &mut wait);
        rank.waits.push(wait);
    }
    for caller in callers.iter().filter(|caller| !inquiry.threads.contains(&caller.thread())) {
        match caller.host_call() {
            Some(call) if call.seconds >= LONG => {
                add_host_wait(rank, &call, inquiry);
                blocked.push(caller.thread());
            }
            Some(_) if matches!(rank.state, State::Computing | State::Sleeping) => rank.state = State::Running,
            _ => {}
        }
    }
    note_finalizing(rank, &callers, inquiry);
    rank.waits.iter_mut().for_each(|wait| wait.stack.truncate(FRAMES));
    if rank.state == State::Waiting {
        threads::count_free(rank, &blocked);
    }
}

fn add_host_wait(rank: &mut Rank, call: &super::caller::HostCall, inquiry: &Inquiry<'_>) {
    if rank.state != State::Waiting {
        rank.state = State::Waiting;
        rank.waits.clear();
    }
    rank.waits.push(Wait {
        call: calls::name(call.number).map(String::from),
        kind: call.kind,
        seconds: call.seconds,
        stack: (inquiry.frames)(&call.stack),
        ..Wait::default()
    });
}

/// A rank in `MPI_Finalize` has finalized once the program's callbacks have run, unless a later one is waiting.
fn note_finalizing(rank: &mut Rank, callers: &[&Caller], inquiry: &Inquiry<'_>) {
    let stage = STAGE.load(Relaxed);
    if stage == 0 {
        return;
    }
    rank.is_finalizing = true;
    if stage != FINALIZED && HAS_CALLBACKS_LEFT.load(Relaxed) {
        return;
    }
    let is_last_call = |call: &str| ["MPI_Finalize", "MPI_Session_finalize"].contains(&call);
    rank.waits.retain(|wait| stage != FINALIZED && !wait.call.as_deref().is_none_or(is_last_call));
    if rank.state != State::Waiting || rank.waits.is_empty() {
        rank.state = State::Finalized;
        rank.waits.clear();
        let caller = callers.iter().find(|caller| caller.recent_calls().next().is_some_and(is_last_call));
        rank.finalized_in = caller.and_then(|caller| (inquiry.frames)(&caller.stack()).into_iter().next());
    }
}

impl Describer<'_> {
    fn add_groups(&mut self, rank: &mut Rank) {
        communicator::each(|communicator| {
            let first_member = (self.inquiry.rank_of)(communicator.members[0]).unwrap_or(0);
            rank.groups.push(record::group_of(communicator, first_member as usize));
            self.groups.push(Known {
                handle: Some(communicator.handle),
                context: Some(format!("{:x}", communicator.context)),
                members: Arc::clone(&communicator.members),
                is_in_collective: communicator.record.calls.is_in_call(),
            });
        });
        window::each(|key, members, fences| {
            let (calls, recent) = fences.read();
            rank.groups.push(Group {
                id: format!("{key:x}.{}", (self.inquiry.rank_of)(members[0]).unwrap_or(0)),
                name: format!("a window of {}", words::count(members.len(), "rank")),
                calls,
                recent: vec![Call { name: "MPI_Win_fence".into(), ..Call::default() }; recent.len()],
                ..Group::default()
            });
            let (members, is_in_collective) = (Arc::clone(members), fences.is_in_call());
            self.groups.push(Known { handle: None, context: None, members, is_in_collective });
        });
    }

    fn translate_messages(&self, rank: &mut Rank) {
        for messages in [&mut rank.receives, &mut rank.unmatched] {
            *messages = messages.drain(..).filter_map(|message| self.translate(&rank.groups, message)).collect();
        }
        let is_known = |comm| self.groups.iter().any(|known| known.handle == Some(comm));
        rank.sends.retain(|send| self.pending.get(&send.key).is_some_and(|request| is_known(request.comm)));
    }

    /// Says what a thread's call waits for.
    fn find_awaited(&self, rank: &mut Rank, wait: &mut Wait) {
        let call = wait.call.clone().unwrap_or_default();
        let is_in_call = |&index: &usize| {
            self.groups[index].is_in_collective
                && rank.groups[index].recent.last().is_some_and(|last| last.name == call)
        };
        let collective = (0..self.groups.len()).find(is_in_call);
        // With several threads it may be another's.
        let awaited =
            self.requests.awaited().filter(|key| self.inquiry.threads.len() <= 1 && self.pending.contains_key(key));
        let awaited_source = wait.receives.iter().find(|receive| Some(receive.key) == awaited).and_then(|it| it.peer);
        wait.receives.clear();
        wait.sends.clear();
        match call.strip_prefix("MPI_").unwrap_or_default() {
            "Recv" | "Mrecv" | "Send" | "Ssend" | "Rsend" | "Sendrecv" | "Sendrecv_replace" | "Wait" | "Waitall"
            | "Test"
                if let Some(key) = awaited =>
            {
                wait.receives.extend(rank.receives.iter().find(|receive| receive.key == key).cloned());
                wait.sends.extend(rank.sends.iter().find(|send| send.key == key).cloned());
                self.add_immediate_collective(rank, wait, self.pending[&key]);
            }
            "Recv" => wait.receives.clone_from(&rank.receives),
            "Send" | "Ssend" | "Rsend" => wait.sends.clone_from(&rank.sends),
            "Probe" | "Mprobe" | "Iprobe" | "Improbe" => wait.receives.extend(self.probed(&rank.groups)),
            stem if ["Wait", "Test", "Request", "Sendrecv"].iter().any(|start| stem.starts_with(start)) => {
                wait.receives.clone_from(&rank.receives);
                wait.sends.clone_from(&rank.sends);
            }
            "Win_lock" | "Win_lock_all" => {
                wait.peer = self.requests.lock_holder.and_then(self.inquiry.rank_of);
            }
            // Only the calls on windows have receives that the program does not know of.
            _ if rank.receives.iter().all(|receive| Some(receive.key) != awaited) => wait.peer = awaited_source,
            _ => {}
        }
        if let Some(index) = collective {
            self.add_collective(rank, wait, index, Some(rank.groups[index].calls));
        }
    }

    fn probed(&self, groups: &[Group]) -> Option<Message> {
        self.translate(groups, (self.inquiry.accepted_by)(self.requests.probed?))
    }

    /// Gives a message MPI's tag and its communicator. `None` for one that a window sends for itself.
    fn translate(&self, groups: &[Group], message: Message) -> Option<Message> {
        let index = self.groups.iter().position(|known| known.context.is_some() && known.context == message.group)?;
        let takes_any_tag = message.ignore & Origin::TAG_BITS != 0;
        let tag = message.tag.filter(|_| !takes_any_tag).map(|tag| tag & Origin::TAG_BITS);
        Some(Message { tag, ignore: 0, group: Some(groups[index].id.clone()), ..message })
    }

    /// A request does not say which call made it. That is known if its communicator has no other, and is not persistent.
    fn add_immediate_collective(&self, rank: &mut Rank, wait: &mut Wait, request: Pending) {
        let index = self.groups.iter().position(|known| known.handle == Some(request.comm));
        let Some(index) = index.filter(|_| request.is_collective) else { return };
        let is_alone =
            self.pending.values().filter(|other| other.is_collective && other.comm == request.comm).count() == 1;
        let group = &rank.groups[index];
        let age = group.recent.iter().rev().position(|call| call.name.starts_with("MPI_I"));
        let number = age.filter(|_| is_alone && !request.is_persistent).map(|age| group.calls - age as u64);
        self.add_collective(rank, wait, index, number);
    }

    fn add_collective(&self, rank: &mut Rank, wait: &mut Wait, index: usize, number: Option<u64>) {
        let group = &mut rank.groups[index];
        let members = self.groups[index].members.iter();
        group.members = members.copied().filter_map(self.inquiry.rank_of).collect();
        wait.group = Some(group.id.clone());
        wait.number = number;
    }
}
