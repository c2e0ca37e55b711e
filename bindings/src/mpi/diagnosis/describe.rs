//! Puts a rank's answer in MPI's terms. It runs on any thread, under the domain's lock, and so may not call MPI.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hawser_diagnosis::{Message, Rank, State, Wait, WaitKind};
use hawser_transport::Peer;
use hawser_transport::raw::Inquiry;
use hawser_transport::status::frames;

use super::{Caller, FINALIZED, STAGE, calls, record, threads};
use crate::mpi::abi::Handle;
use crate::mpi::request::{Pending, Requests};
use crate::mpi::status::Origin;
use crate::mpi::{communicator, job};

/// The program's frames that a wait shows.
const FRAMES: usize = 6;
/// A shorter time in the host, in seconds, is no wait yet.
const LONG: f64 = 0.02;

/// What is needed of a communicator besides its place among the rank's groups.
struct Known {
    handle: Handle,
    /// In hexadecimal, as the transport gives it.
    context: String,
    members: Arc<[Peer]>,
    is_in_collective: bool,
}

struct Describer<'a> {
    requests: &'a Requests,
    inquiry: &'a Inquiry<'a>,
    ranks: HashMap<Peer, u32>,
    communicators: Vec<Known>,
    pending: HashMap<u64, Pending>,
}

pub fn describe(requests: &Requests, rank: &mut Rank, inquiry: &Inquiry<'_>) {
    // The vote may not have ended here.
    let Some(job) = job::running() else { return };
    let ranks = job.members.iter().copied().zip(0..).collect();
    let mut describer = Describer { requests, inquiry, ranks, communicators: Vec::new(), pending: requests.pending() };
    rank.lost_peers = requests.lost_peers().filter_map(|peer| describer.ranks.get(&peer).copied()).collect();
    describer.add_groups(rank);
    describer.translate_messages(rank);

    let callers = Caller::all();
    let first = callers.iter().min_by_key(|caller| (caller.thread() != std::process::id(), caller.thread()));
    rank.recent_calls = first.into_iter().flat_map(|caller| caller.recent_calls()).map(String::from).collect();
    rank.recent_calls.reverse();

    let mut blocked = inquiry.threads.to_vec();
    for (index, mut wait) in std::mem::take(&mut rank.waits).into_iter().enumerate() {
        // A thread that polls is not listed, and is taken to be the first.
        let thread = inquiry.threads.get(index);
        let caller = thread.map_or(first, |&thread| callers.iter().find(|caller| caller.thread() == thread));
        wait.call = caller.and_then(|caller| caller.recent_calls().next()).map(String::from);
        describer.find_awaited(rank, &mut wait);
        rank.waits.push(wait);
    }
    for caller in callers.iter().filter(|caller| !inquiry.threads.contains(&caller.thread())) {
        match caller.host_call() {
            Some(call) if call.seconds >= LONG => {
                add_host_wait(rank, &call);
                blocked.push(caller.thread());
            }
            Some(_) if matches!(rank.state, State::Computing | State::Sleeping) => rank.state = State::Running,
            _ => {}
        }
    }
    note_finalizing(rank, &callers);
    rank.waits.iter_mut().for_each(|wait| wait.stack.truncate(FRAMES));
    if rank.state == State::Waiting {
        threads::count_free(rank, &blocked);
    }
}

fn add_host_wait(rank: &mut Rank, call: &super::caller::HostCall) {
    if rank.state != State::Waiting {
        rank.state = State::Waiting;
        rank.waits.clear();
    }
    rank.waits.push(Wait {
        call: calls::name(call.number).map(String::from),
        kind: calls::traits(call.number).in_host.unwrap_or(WaitKind::Mpi),
        seconds: call.seconds,
        stack: frames(&call.stack),
        ..Wait::default()
    });
}

/// A rank in `MPI_Finalize` has finalized, unless a callback of the program's is waiting.
fn note_finalizing(rank: &mut Rank, callers: &[&Caller]) {
    let stage = STAGE.load(Relaxed);
    if stage == 0 {
        return;
    }
    rank.is_finalizing = true;
    let is_last_call = |call: &str| ["MPI_Finalize", "MPI_Session_finalize"].contains(&call);
    rank.waits.retain(|wait| stage != FINALIZED && !wait.call.as_deref().is_none_or(is_last_call));
    if rank.state != State::Waiting || rank.waits.is_empty() {
        rank.state = State::Finalized;
        rank.waits.clear();
        let caller = callers.iter().find(|caller| caller.recent_calls().next().is_some_and(is_last_call));
        rank.finalized_in = caller.and_then(|caller| frames(&caller.stack()).into_iter().next());
    }
}

impl Describer<'_> {
    fn add_groups(&mut self, rank: &mut Rank) {
        // The transport's own are those of windows.
        rank.groups.clear();
        communicator::each(|communicator| {
            let first_member = self.ranks.get(&communicator.members[0]).copied().unwrap_or(0);
            rank.groups.push(record::group_of(communicator, first_member as usize));
            self.communicators.push(Known {
                handle: communicator.handle,
                context: format!("{:x}", communicator.context),
                members: Arc::clone(&communicator.members),
                is_in_collective: communicator.record.calls.is_in_call(),
            });
        });
    }

    /// Gives each message MPI's tag and its communicator, and drops those that windows send for themselves.
    fn translate_messages(&self, rank: &mut Rank) {
        let ids = self.communicators.iter().zip(&rank.groups).map(|(known, group)| (&known.context, &group.id));
        let ids: HashMap<_, _> = ids.collect();
        for messages in [&mut rank.receives, &mut rank.unmatched] {
            messages.retain_mut(|message| {
                let id = message.group.as_ref().and_then(|context| ids.get(context));
                id.map(|&id| translate(message, id)).is_some()
            });
        }
        let is_known = |comm| self.communicators.iter().any(|known| known.handle == comm);
        rank.sends.retain(|send| self.pending.get(&send.key).is_some_and(|request| is_known(request.comm)));
    }

    /// Says what a thread's call waits for.
    fn find_awaited(&self, rank: &mut Rank, wait: &mut Wait) {
        let call = wait.call.clone().unwrap_or_default();
        wait.group = None;
        wait.number = None;
        let is_in_call = |&index: &usize| {
            self.communicators[index].is_in_collective
                && rank.groups[index].recent.last().is_some_and(|last| last.name == call)
        };
        let collective = (0..self.communicators.len()).find(is_in_call);
        (wait.receives, wait.sends) = (rank.receives.clone(), rank.sends.clone());
        // With several threads it may be another's.
        let awaited =
            self.requests.awaited().filter(|key| self.inquiry.threads.len() == 1 && self.pending.contains_key(key));
        match (call.strip_prefix("MPI_").unwrap_or_default(), awaited) {
            ("Recv" | "Mrecv" | "Send" | "Ssend" | "Rsend" | "Sendrecv" | "Sendrecv_replace", Some(key))
            | ("Wait" | "Waitall", Some(key)) => {
                wait.receives.retain(|receive| receive.key == key);
                wait.sends.retain(|send| send.key == key);
                self.add_immediate_collective(rank, wait, self.pending[&key]);
            }
            ("Recv", None) => wait.sends.clear(),
            ("Send" | "Ssend" | "Rsend", None) => wait.receives.clear(),
            ("Probe" | "Mprobe", _) => (wait.receives, wait.sends) = (self.probed(rank), Vec::new()),
            (stem, _) if ["Wait", "Test", "Request", "Sendrecv"].iter().any(|start| stem.starts_with(start)) => {}
            _ => (wait.receives, wait.sends) = (Vec::new(), Vec::new()),
        }
        if let Some(index) = collective {
            self.add_collective(rank, wait, index, Some(rank.groups[index].calls));
        }
    }

    fn probed(&self, rank: &Rank) -> Vec<Message> {
        let message = self.requests.probed.map(self.inquiry.accepted_by).and_then(|mut message| {
            let index = self.communicators.iter().position(|known| Some(&known.context) == message.group.as_ref())?;
            translate(&mut message, &rank.groups[index].id);
            Some(message)
        });
        message.into_iter().collect()
    }

    /// A request does not say which call made it. That is known if its communicator has no other, and is not persistent.
    fn add_immediate_collective(&self, rank: &mut Rank, wait: &mut Wait, request: Pending) {
        let index = self.communicators.iter().position(|known| known.handle == request.comm);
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
        let members = self.communicators[index].members.iter();
        group.members = members.filter_map(|member| self.ranks.get(member).copied()).collect();
        wait.group = Some(group.id.clone());
        wait.number = number;
    }
}

fn translate(message: &mut Message, group: &str) {
    let takes_any_tag = message.ignore & Origin::TAG_BITS != 0;
    message.tag = message.tag.filter(|_| !takes_any_tag).map(|tag| tag & Origin::TAG_BITS);
    message.ignore = 0;
    message.group = Some(group.into());
}
