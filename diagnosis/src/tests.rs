use super::*;

const WORLD: &str = "0";

fn job(size: u32, state_of: impl Fn(u32) -> Rank) -> Snapshot {
    let ranks = (0..size).map(|rank| Rank { rank, host: "node3".into(), pid: Some(811 + rank), ..state_of(rank) });
    let mut ranks: Vec<_> = ranks.collect();
    ranks.iter_mut().flat_map(|rank| &mut rank.groups).for_each(|group| group.members = (0..size).collect());
    Snapshot::of_job("1".into(), Interface::Mpi, 0.01, ranks)
}

fn only(state: State) -> Rank {
    Rank { state, ..Rank::default() }
}

fn waiting(call: &str, wait: Wait) -> Rank {
    Rank { waits: vec![Wait { call: Some(call.into()), seconds: 250.0, ..wait }], ..only(State::Waiting) }
}

fn message(peer: u32, tag: u64) -> Message {
    Message { peer: Some(peer), tag: Some(tag), group: Some(WORLD.into()), ..Message::default() }
}

fn receiving(from: u32, tag: u64) -> Rank {
    waiting("MPI_Recv", Wait { receives: vec![message(from, tag)], ..Wait::default() })
}

fn call(name: &str) -> Call {
    Call { name: name.into(), ..Call::default() }
}

fn having_called(calls: u64, last: Call, rank: Rank) -> Rank {
    let world =
        Group { id: WORLD.into(), name: "MPI_COMM_WORLD".into(), calls, recent: vec![last], ..Group::default() };
    Rank { groups: vec![world], ..rank }
}

fn in_collective(number: u64, call: Call) -> Rank {
    let wait = Wait { group: Some(WORLD.into()), number: Some(number), ..Wait::default() };
    having_called(number, call.clone(), waiting(&call.name, wait))
}

fn in_allreduce() -> Rank {
    in_collective(1204, call("MPI_Allreduce"))
}

#[track_caller]
fn assert_says(snapshot: &Snapshot, cause: Cause, sentences: &[&str]) {
    let diagnosis = Diagnosis::of(snapshot);
    let said: Vec<_> = diagnosis.lines.iter().map(|line| line.text.as_str()).collect();
    assert_eq!((diagnosis.cause, &said[..sentences.len().min(said.len())]), (cause, sentences));
}

fn wrong_tag() -> Snapshot {
    job(512, |rank| if rank == 1 { Rank { unmatched: vec![message(0, 7)], ..receiving(0, 8) } } else { in_allreduce() })
}

#[test]
fn a_wrong_tag_is_the_cause_of_the_cycle_that_it_makes() {
    let sentences = [
        "Rank 1 (node3, pid 812) has waited 4 min in MPI_Recv for tag 8 from rank 0, \
         and holds an unmatched message from rank 0 with tag 7.",
        "Ranks 0, 2-511 wait for it in MPI_Allreduce number 1,204 on MPI_COMM_WORLD.",
    ];
    assert_says(&wrong_tag(), Cause::UnmatchedMessage, &sentences);
}

#[test]
fn an_early_message_is_not_blamed_while_its_sender_computes() {
    let early = Rank { unmatched: vec![message(0, 7)], ..receiving(0, 8) };
    let snapshot = job(2, |rank| if rank == 1 { early.clone() } else { only(State::Computing) });
    assert_says(&snapshot, Cause::Computing, &["Rank 0 (node3, pid 811) is computing, outside MPI."]);
}

#[test]
fn each_state_of_a_rank_that_others_wait_for_is_told_apart() {
    for (state, cause, predicate) in [
        (State::Dead, Cause::Dead, "has died"),
        (State::Stopped, Cause::Stopped, "is stopped, by a signal or a debugger"),
        (State::Unreachable, Cause::Unreachable, "cannot be reached"),
        (State::Silent, Cause::Silent, "does not answer, as happens when a process is stopped"),
        (State::Finalized, Cause::Finalized, "has finalized"),
        (State::Computing, Cause::Computing, "is computing, outside MPI"),
    ] {
        let snapshot = job(4, |rank| if rank == 2 { only(state) } else { in_allreduce() });
        let rest = "Ranks 0-1, 3 wait for it in MPI_Allreduce number 1,204 on MPI_COMM_WORLD.";
        assert_says(&snapshot, cause, &[&format!("Rank 2 (node3, pid 813) {predicate}."), rest]);
        assert_eq!(time_blocked(&snapshot).is_some(), state == State::Finalized);
    }
}

#[test]
fn ranks_that_cannot_reach_each_other_make_no_cycle() {
    let snapshot = job(2, |rank| Rank { cut_off_peers: vec![1 - rank].into(), ..receiving(1 - rank, 0) });
    let sentence = "Rank 0 (node3, pid 811) is cut off from rank 1 (node3, pid 812), and is trying to connect again.";
    assert_says(&snapshot, Cause::CutOff, &[sentence]);
}

#[test]
fn a_rank_that_was_seen_to_close_has_not_died() {
    let witness = Rank { closed_peers: vec![1].into(), ..only(State::Running) };
    let snapshot = job(2, |rank| if rank == 1 { only(State::Dead) } else { witness.clone() });
    assert_eq!(snapshot.ranks[1].state, State::Finalized);
}

#[test]
fn a_cycle_is_found_behind_a_chain_and_beside_a_rank_that_computes() {
    let snapshot =
        job(5, |rank| if rank == 4 { only(State::Computing) } else { receiving([1, 2, 3, 1][rank as usize], 0) });
    assert_says(&snapshot, Cause::Cycle, &["Ranks 1-3 wait for each other in a cycle: 1 -> 2 -> 3 -> 1."]);
    assert_says(&job(1, |_| receiving(0, 0)), Cause::Cycle, &["Rank 0 (node3, pid 811) waits for itself."]);
}

#[test]
fn waits_that_began_during_the_snapshot_make_no_cycle() {
    let snapshot = Snapshot { seconds: 300.0, ..job(2, |rank| receiving(1 - rank, 0)) };
    assert_eq!((Diagnosis::of(&snapshot).cause, time_blocked(&snapshot)), (Cause::None, None));
}

#[test]
fn a_mismatch_names_the_odd_rank_and_both_calls() {
    let reduce = |root, operation: &str, bytes| Call {
        root: Some(root),
        operation: Some(operation.into()),
        bytes: Some(bytes),
        ..call("MPI_Reduce")
    };
    for (odd, said_odd, said_usual) in [
        (call("MPI_Bcast"), "MPI_Bcast", "MPI_Reduce"),
        (reduce(2, "MPI_SUM", 8), "MPI_Reduce with root 2", "MPI_Reduce with root 1"),
        (reduce(1, "MPI_MAX", 8), "MPI_Reduce with MPI_MAX", "MPI_Reduce with MPI_SUM"),
        (reduce(1, "MPI_SUM", 4), "MPI_Reduce on 4 bytes", "MPI_Reduce on 8 bytes"),
    ] {
        let snapshot = job(4, |rank| match rank {
            0 => having_called(3, odd.clone(), only(State::Finalized)),
            _ => in_collective(3, reduce(1, "MPI_SUM", 8)),
        });
        let sentence = format!(
            "Rank 0 (node3, pid 811) called {said_odd} where ranks 1-3 called {said_usual}, \
             in collective number 3 on MPI_COMM_WORLD."
        );
        assert_says(&snapshot, Cause::Mismatch, &[&sentence]);
        assert!(time_blocked(&snapshot).is_some());
    }
}

#[test]
fn a_difference_that_holds_no_rank_up_is_not_blamed() {
    let earlier = |name| Group {
        calls: 1204,
        recent: vec![call(name), call("MPI_Allreduce")],
        ..in_allreduce().groups.remove(0)
    };
    let snapshot = job(3, |rank| match rank {
        0 => having_called(1203, call("MPI_Bcast"), only(State::Computing)),
        _ => Rank { groups: vec![earlier("MPI_Reduce")], ..in_allreduce() },
    });
    assert_says(&snapshot, Cause::Computing, &["Rank 0 (node3, pid 811) is computing, outside MPI."]);
}

#[test]
fn a_rank_that_seldom_polls_is_shown_with_what_it_lacks() {
    let seldom = Rank { recent_calls: vec!["MPI_Test".into()], receives: vec![message(0, 8)], ..only(State::Sleeping) };
    let diagnosis = Diagnosis::of(&job(2, |rank| if rank == 1 { seldom.clone() } else { in_allreduce() }));
    assert_eq!(diagnosis.lines[0].detail.as_deref(), Some("after MPI_Test, looking for tag 8 from rank 0"));
}

#[test]
fn any_job_fits_a_screen_and_leaves_no_rank_out() {
    let ring = job(1538, |rank| receiving((rank + 1) % 1538, rank.into()));
    let scattered = job(1538, |rank| match rank % 3 {
        0 => only(State::Stopped),
        1 => in_collective(rank.into(), call("MPI_Bcast")),
        _ => receiving(rank / 2, 0),
    });
    for snapshot in [ring, scattered] {
        let diagnosis = Diagnosis::of(&snapshot);
        let text = diagnosis.to_string();
        assert!(text.lines().count() <= 20 && text.lines().all(|line| line.len() <= 160), "{text}");
        assert_eq!(diagnosis.lines.iter().flat_map(|line| line.ranks.iter()).collect::<Ranks>().len(), 1538);
    }
}

#[test]
fn whatever_may_still_move_is_no_deadlock() {
    assert_eq!(time_blocked(&wrong_tag()), Some(250.0));
    let hopes: [fn(&mut Rank); 7] = [
        |rank| rank.cut_off_peers = vec![0].into(),
        |rank| rank.free_threads = 1,
        |rank| rank.is_transferring = true,
        |rank| rank.counters.balance = 1,
        |rank| rank.state = State::Polling,
        |rank| rank.waits[0].kind = WaitKind::Mpi,
        |rank| *rank = Rank { rank: rank.rank, ..only(State::Sleeping) },
    ];
    for (index, hope) in hopes.iter().enumerate() {
        let mut snapshot = wrong_tag();
        hope(&mut snapshot.ranks[7]);
        assert_eq!(time_blocked(&snapshot), None, "{index}");
    }
    assert_eq!(time_blocked(&job(4, |_| in_allreduce())), None, "it may be a slow one");
    assert_eq!(time_blocked(&job(4, |_| waiting("MPI_Win_fence", Wait::default()))), None);
    let in_callback = Rank { is_finalizing: true, ..in_allreduce() };
    assert_eq!(
        time_blocked(&job(2, |rank| if rank == 0 { only(State::Finalized) } else { in_callback.clone() })),
        None
    );
}

#[test]
fn a_deadlock_needs_two_snapshots_with_nothing_in_between() {
    let mut later = wrong_tag();
    later.ranks.iter_mut().for_each(|rank| rank.counters.seconds = 1.0);
    assert!(is_deadlocked(&wrong_tag(), &later));
    let changes: [fn(&mut Rank); 3] = [
        |rank| rank.counters.sent_messages = 1,
        |rank| rank.counters.parked_nanoseconds = 1,
        |rank| rank.waits[0].seconds = 0.5,
    ];
    for change in changes {
        let mut later = later.clone();
        change(&mut later.ranks[7]);
        assert!(!is_deadlocked(&wrong_tag(), &later));
    }
}

#[test]
fn a_name_cannot_command_the_terminal() {
    let mut snapshot = wrong_tag();
    snapshot.ranks.iter_mut().flat_map(|rank| &mut rank.groups).for_each(|group| group.name = "\x1b[2Jx\n".into());
    assert!(Diagnosis::of(&snapshot).to_string().contains(" on ?[2Jx?."));
}
