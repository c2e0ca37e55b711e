//! The input is a program for three ranks, and the lies that are told between them: in greetings, datagrams,
//! introductions, stream frames, ring cells, the heads of messages, one-sided operations and collectives, and addresses.

use std::time::Duration;

use hawser_transport::raw::{Atomic, Block, Blocks, Collective, Operands, Operator};
use hawser_transport::{Address, AtomicOp, Completion, Datatype, Error, Label, Peer, Place, Reduction, Selector};

use super::edit::Edit;
use super::input::Input;
use super::job::{Job, RANKS, REGION_KEY, Rank};

/// Either side of what fits a cell, a part of the pool and an eager message.
const LENS: [usize; 12] = [8, 0, 1, 16, 24, 32, 40, 64, 200, 256, 9000, 66_000];
const MOST_STEPS: usize = 48;

/// Runs one input, and panics on a finding.
pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let mut job = Job::choose(input);
    for _ in 0..MOST_STEPS {
        if input.0.is_empty() {
            break;
        }
        step(&mut job, input);
    }
    job.finish();
}

fn step(job: &mut Job, input: &mut Input<'_>) {
    let (what, who) = (input.below(24), input.below(RANKS * RANKS));
    let (rank, other) = (&job.ranks[who / RANKS], who % RANKS);
    let peer = rank.peers[other];
    match what {
        0..=4 => job.liar.plans.push((input.below(16) as u8, Edit::choose(input, rank.landmark), input.flag())),
        5 | 6 => job.run(input.below(64)),
        7 => _ = job.deliver(),
        8..=10 => send(rank, peer, input),
        11..=13 => receive(rank, peer, input),
        14..=17 => reach(rank, peer, input),
        // Only a simulated network may be asked for an address that nobody here owns.
        18 if job.network.is_some() => {
            let mut bytes = job.ranks[other].address.to_bytes().to_vec();
            Edit::choose(input, 0).apply(&mut bytes);
            let insert = |address| rank.domain.with(|access| access.insert(rank.endpoint, &address));
            if let Ok(peer) = Address::from_bytes(&bytes).and_then(insert) {
                send(rank, peer, input);
            }
        }
        19..=21 => collective(job, input),
        _ => match input.below(6) {
            0 => _ = job.network.as_ref().map(|network| network.reset_random_connection()),
            1 => _ = rank.domain.with(|access| access.provoke_dto_error(peer)),
            2 => _ = rank.domain.with(|access| access.watch(peer)),
            3 => rank.close_regions(),
            4 => _ = job.ranks[other].drain(),
            _ => {
                let timeout = Duration::from_secs(1);
                rank.post(0, |access, _, context| access.connect_all(rank.endpoint, &rank.peers, timeout, context));
            }
        },
    }
}

fn send(rank: &Rank, to: Peer, input: &mut Input<'_>) {
    let label = input.pick(&[Label::tagged(0), Label::tagged(1).with_data(7), Label::untagged()]);
    let completion = input.pick(&[Completion::Buffered, Completion::Delivered, Completion::Matched]);
    rank.post(input.pick(&LENS), |access, body, context| match input.below(3) {
        0 => access.send(to, label, body, completion, context),
        1 => access.send_copy(to, label, &body, completion, context),
        _ => access.inject(to, label, &body).map(|()| access.sink().end(context, true)),
    });
}

fn receive(rank: &Rank, from: Peer, input: &mut Input<'_>) {
    let selector = input.pick(&[Selector::tagged(0).ignoring(u64::MAX), Selector::tagged(1), Selector::untagged()]);
    let selector = if input.flag() { selector.from(from) } else { selector };
    rank.post(input.pick(&LENS), |access, into, context| match input.below(4) {
        0 | 1 => access.receive(rank.endpoint, selector, into, context),
        2 => access.receive_many(rank.endpoint, selector, into, input.below(32), context),
        _ => match access.claim(rank.endpoint, selector)?.ok_or(Error::TryAgain)? {
            (_, claim) if input.flag() => access.receive_claimed(claim, into, context),
            (_, claim) => access.discard(claim).map(|()| access.sink().end(context, true)),
        },
    });
}

fn reach(rank: &Rank, peer: Peer, input: &mut Input<'_>) {
    let at = Place { key: REGION_KEY, address: input.byte().into() };
    rank.post(input.pick(&LENS), |access, buffer, context| match input.below(3) {
        0 => access.put(peer, at, buffer, input.pick(&[None, Some(1), Some(u64::MAX)]), context),
        1 => access.get(peer, at, buffer, context),
        _ => {
            let op = input.pick(&[AtomicOp::Sum, AtomicOp::Read, AtomicOp::SwapIfEq, AtomicOp::Min]);
            let datatype = input.pick(&[Datatype::U64, Datatype::U8, Datatype::F32, Datatype::I128]);
            let operand = &buffer.to_owned();
            let atomic = Atomic { op, datatype, operand, compare: operand };
            access.atomic(peer, at, atomic, input.flag().then_some(buffer), context)
        }
    });
}

/// Most often all ranks make the same call.
fn collective(job: &mut Job, input: &mut Input<'_>) {
    let (kind, root, len, absent) = (input.below(11), input.below(RANKS), input.pick(&LENS), input.below(4 * RANKS));
    let timeout = input.pick(&[None, None, Some(Duration::from_secs(2))]);
    let operator = Operator::new(Reduction::Sum, Datatype::U8).unwrap();
    let reversed = [2, 1, 0].map(|place| Block { offset: place * len as isize, len });
    let blocks = if input.flag() { Blocks::Varied(&reversed) } else { Blocks::Equal(len) };
    for (_, rank) in job.ranks.iter_mut().enumerate().filter(|(rank, _)| *rank != absent) {
        let Some(mut group) = rank.group.take() else { continue };
        rank.post(2 * RANKS * len, |access, buffer, context| {
            let input = buffer.contiguous().unwrap().cast_const();
            let output = input.cast_mut().wrapping_add(RANKS * len);
            let operands = Operands { input, output, len, operator };
            let collective = [
                Collective::Barrier,
                Collective::Broadcast { root, buffer: output.into(), len },
                Collective::Reduce { root, operands },
                Collective::Allreduce(operands),
                Collective::Scan(operands),
                Collective::ExclusiveScan(operands),
                Collective::ReduceScatter { input, blocks, output, operator },
                Collective::Gather { root, input: input.into(), len, output: output.into(), blocks },
                Collective::Scatter { root, input: input.into(), blocks, output: output.into(), len },
                Collective::Allgather { input: input.into(), output: output.into(), blocks },
                Collective::Alltoall { input: input.into(), sent: blocks, output: output.into(), received: blocks },
            ][kind];
            // SAFETY: each half of the buffer holds a block for every rank, and the ledger keeps it.
            unsafe { access.start_collective(&mut group, &collective, timeout, context) }
        });
        rank.group = Some(group);
    }
}
