//! Jobs on the bench of cards.

use test_support::{Outcome, cards, succeed};

use crate::job::{assert_carried_by, compile, lines_of};
use crate::verbs::{alone, assert_all_passed};

/// It has no shared receive queue and no atomics, and unlike a real one, it lets peers write.
const IN_CI: &str = "irdma,stale_psn=0";

fn run(card: &str, ranks: usize, source: &str, arguments: &[&str]) -> Outcome {
    let outcome = alone(|cluster| {
        let mut job = cluster.job(ranks);
        job.envs(cards::environment(card)).env("HAWSER_LINKS", "verbs,tcp");
        succeed(job.arg(compile(source)).args(arguments))
    });
    assert_all_passed(&outcome);
    outcome
}

fn warnings(rank: usize, outcome: &Outcome) -> Vec<&str> {
    lines_of(rank, &outcome.stderr).into_iter().filter(|line| line.contains("WARN")).collect()
}

fn assert_passes_on_verbs(card: &str, ranks: usize, source: &str, arguments: &[&str]) {
    println!("{source} on {card}");
    let outcome = run(card, ranks, source, arguments);
    assert_carried_by("verbs", ranks, &outcome);
    assert!((0..ranks).all(|rank| warnings(rank, &outcome).is_empty()), "{outcome:?}");
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
fn on_verbs_a_short_job_passes_and_a_put_is_one_work_request() {
    assert_passes_on_verbs(IN_CI, 2, "tests/mpi/cards.c", &["counted"]);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
fn on_verbs_every_card_conforms() {
    for card in cards::WITH_RC {
        let arguments: &[&str] = if card == cards::GRANTS_ONLY_READS { &[] } else { &["counted"] };
        assert_passes_on_verbs(card, 2, "tests/mpi/cards.c", arguments);
        assert_passes_on_verbs(card, 2, "tests/mpi/conformance.c", &[]);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
fn a_card_that_verbs_cannot_use_means_tcp_and_one_warning() {
    let outcome = run(cards::WITHOUT_RC, 2, "tests/mpi/cards.c", &[]);
    assert_carried_by("tcp", 2, &outcome);
    for rank in 0..2 {
        assert!(matches!(warnings(rank, &outcome)[..], [only] if only.contains("rxe0")), "{outcome:?}");
    }
}
