//! What a rank says of itself, and of the ranks that cannot.

use dapl_core::engine::Adapter;
use dapl_core::engine::activity::{self, Stack};
use dapl_core::settings::identity;
use hawser_diagnosis::{Counters, Detail, Frame, Interface, Message, Rank, State, Wait};

use super::{Contact, Job, Thread};
use crate::collective::Collectives;
use crate::pool::Pool;
use crate::tagged::Listing;
use crate::types::{FailureKind, Inquiry, Pattern, PeerIndex, TagSpace};

/// The beginnings of the names of libraries that stand between a program and Hawser.
const LIBRARIES: [&str; 5] = ["libhawser", "libmpi", "libfabric", "libc.so", "libffi"];

/// The frames of a stack that are the program's own.
fn own_frames(stack: &Stack) -> Vec<Frame> {
    let is_library = |name: &str| LIBRARIES.iter().any(|library| name.starts_with(library));
    let located = stack.locate().into_iter();
    let own = located.filter(|(path, _)| !path.file_name().is_some_and(|name| is_library(&name.to_string_lossy())));
    own.map(|(path, address)| Frame { object: path.to_string_lossy().into(), address, ..Frame::default() }).collect()
}

/// This rank's state. `refine` puts it in the terms of the binding.
pub(crate) fn describe(
    pool: &Pool,
    listing: Listing,
    collectives: &Collectives,
    adapter: &Adapter,
    detail: Detail,
    refine: &mut dyn FnMut(&mut Rank, &Inquiry<'_>),
) -> Rank {
    let frames = |stack: &Stack| match detail {
        Detail::WithoutStacks => Vec::new(),
        Detail::WithStacks => own_frames(stack),
    };
    let Listing { receives, sends, early } = listing;
    let unmatched = early.into_iter().map(|(peer, envelope, len)| Message {
        tag: envelope.label().tag,
        group: group_of(envelope.space),
        bytes: Some(len as u64),
        ..message_with(pool, peer)
    });
    let mut rank = Rank {
        host: identity::host_name(),
        pid: Some(std::process::id()),
        receives: receives.into_iter().map(|(pattern, key)| Message { key, ..accepted_by(pool, pattern) }).collect(),
        sends: sends.into_iter().map(|(peer, key)| Message { key, ..message_with(pool, peer) }).collect(),
        unmatched: unmatched.collect(),
        is_transferring: pool.channels.is_receiving(),
        ..Rank::default()
    };
    add_peers(&mut rank, pool);
    rank.cut_off_peers = pool.cut_off_peers(adapter).filter_map(|peer| pool.rank_of(peer.index)).collect();

    let (long_waits, waited) = activity::waits();
    rank.counters.seconds = adapter.now().as_secs_f64();
    rank.counters.waited_seconds = waited.as_secs_f64();
    rank.state = match () {
        () if !long_waits.is_empty() => State::Waiting,
        () if activity::is_polling() => State::Polling,
        () if activity::is_calling() => State::Running,
        () if Thread::all().into_iter().any(|thread| thread.is_running() && !thread.is_hawsers()) => State::Computing,
        () => State::Sleeping,
    };
    // Which of its operations a thread waits for, only a binding can tell.
    let any_operation = Wait { receives: rank.receives.clone(), sends: rank.sends.clone(), ..Wait::default() };
    for wait in &long_waits {
        let seconds = wait.began.elapsed().as_secs_f64();
        rank.waits.push(Wait { seconds, stack: frames(&wait.stack), ..any_operation.clone() });
    }
    rank.waits.extend((rank.state == State::Polling).then_some(any_operation));

    add_groups(&mut rank, pool, collectives);

    let threads: Vec<_> = long_waits.iter().map(|wait| wait.thread).collect();
    refine(
        &mut rank,
        &Inquiry {
            threads: &threads,
            accepted_by: &|pattern| accepted_by(pool, pattern),
            rank_of: &|peer| pool.rank_of(pool.check(peer).ok()?),
            frames: &frames,
        },
    );
    rank.waits.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
    rank.trim();
    rank
}

/// Lists the groups that keep a history. Each one's blocking call is taken to be one of the rank's waits.
fn add_groups(rank: &mut Rank, pool: &Pool, collectives: &Collectives) {
    let mut waits = rank.waits.iter_mut();
    for membership in collectives.memberships() {
        let mut group = membership.describe();
        if membership.history.calls.is_in_call()
            && let Some(wait) = waits.next()
        {
            group.members =
                membership.members.iter().filter_map(|&peer| pool.rank_of(pool.check(peer).ok()?)).collect();
            wait.receives.clear();
            wait.sends.clear();
            wait.group = Some(group.id.clone());
            // Without its members' ranks, nobody can tell who is missing.
            wait.number = Some(group.calls).filter(|_| !group.members.is_empty());
        }
        rank.groups.extend((group.calls > 0).then_some(group));
    }
}

fn add_peers(rank: &mut Rank, pool: &Pool) {
    let mut closed = Vec::new();
    for (peer, fate) in pool.fates() {
        let channel = &pool.channels[peer];
        let (sent, received) = channel.traffic();
        let Counters { sent_messages, sent_bytes, received_messages, received_bytes, balance, .. } = &mut rank.counters;
        *sent_messages += sent.messages;
        *sent_bytes += sent.bytes;
        *received_messages += received.messages;
        *received_bytes += received.bytes;
        match fate {
            None => *balance += sent.messages.wrapping_sub(received.messages).cast_signed(),
            Some(FailureKind::Closed) => closed.extend(pool.rank_of(peer)),
            Some(_) => {}
        }
        rank.is_transferring |= channel.has_requests() || (channel.backlog_len() > 0 && !channel.is_open());
    }
    rank.closed_peers = closed.into();
}

fn message_with(pool: &Pool, peer: PeerIndex) -> Message {
    let rank = pool.rank_of(peer);
    let name = || if pool.is_loopback(peer) { "itself".into() } else { pool.name(peer) };
    Message { peer: rank, peer_name: rank.is_none().then(name), ..Message::default() }
}

fn accepted_by(pool: &Pool, Pattern { source, space, tag, ignore }: Pattern) -> Message {
    let source = source.and_then(|source| pool.check(source).ok());
    Message {
        tag: (space != TagSpace::UNTAGGED && ignore != u64::MAX).then_some(tag),
        ignore,
        group: group_of(space),
        ..source.map(|source| message_with(pool, source)).unwrap_or_default()
    }
}

/// A binding knows a space of its own by its number, in hexadecimal.
fn group_of(space: TagSpace) -> Option<String> {
    (space != TagSpace::TAGGED && space != TagSpace::UNTAGGED).then(|| format!("{:x}", space.0))
}

/// A rank that has not answered.
pub(super) fn absent(pool: &Pool, job: &Job, rank: u32, state: State) -> Rank {
    let (host, pid) = pool.whereabouts(job.members[rank as usize].index);
    Rank { rank, host, pid, state, ..Rank::default() }
}

/// The stopped ranks that follow this one on its host. Each rank looks as far as the next that can answer, so that
/// between them they look at each once.
pub(super) fn stopped_neighbors(pool: &Pool, interface: Interface, job: &Job) -> Vec<Rank> {
    let host = |rank: u32| pool.address_of(job.members[rank as usize].index).map(|address| &address.listener().adapter);
    let is_here = |rank: &u32| host(*rank).zip(host(job.rank)).is_some_and(|(its, own)| its.shares_host_with(own));
    let following = (job.rank + 1..job.members.len() as u32).chain(0..job.rank).filter(is_here);
    let neighbors = following.filter_map(|rank| Contact::neighbor(interface, job, rank));
    neighbors.map(|neighbor| neighbor.seen_from_outside()).take_while(|rank| rank.state == State::Stopped).collect()
}
