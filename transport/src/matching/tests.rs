//! Both queues against a plain list.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::{Early, MatchBits, Posted};
use crate::types::{Pattern, Peer, PeerIndex, TagSpace};

const SPACE: TagSpace = TagSpace::new(0);

#[derive(Clone, Debug)]
enum Step<Stored, Sought> {
    Push(Stored),
    Peek(Sought),
    Take(Sought),
    Remove(Index),
}

fn model_accepts(pattern: Pattern, message: MatchBits) -> bool {
    pattern.source.is_none_or(|source| source.index == message.source)
        && pattern.space == message.space
        && pattern.tag | pattern.ignore == message.tag | pattern.ignore
}

fn messages() -> impl Strategy<Value = MatchBits> + Clone {
    (0..3u32, 0..2u64, 0..32u64).prop_map(|(source, space, tag)| MatchBits {
        source: PeerIndex(source),
        space: TagSpace::new(space),
        tag: tag.rotate_right(2),
    })
}

fn patterns(masks: u64) -> impl Strategy<Value = Pattern> + Clone {
    let ignore = prop_oneof![60 => (0..masks).prop_map(|mask| mask.rotate_right(2)), 1 => Just(u64::MAX)];
    (messages(), any::<bool>(), ignore).prop_map(|(MatchBits { source, space, tag }, has_source, ignore)| Pattern {
        source: has_source.then_some(Peer { index: source, serial: 1 }),
        space,
        tag,
        ignore,
    })
}

/// Phases that fill, churn and drain a queue, so that it is by turns deep, stale and empty.
fn scripts<A, B>(stored: A, sought: B) -> impl Strategy<Value = Vec<Step<A::Value, B::Value>>>
where
    A: Strategy + Clone + 'static,
    B: Strategy + Clone + 'static,
{
    let phase = prop_oneof![Just(40u32), Just(8), Just(1)].prop_flat_map(move |pushes| {
        let step = prop_oneof![
            pushes => stored.clone().prop_map(Step::Push),
            3 => sought.clone().prop_map(Step::Peek),
            5 => sought.clone().prop_map(Step::Take),
            3 => any::<Index>().prop_map(Step::Remove),
        ];
        prop::collection::vec(step, 0..600)
    });
    prop::collection::vec(phase, 1..6).prop_map(|phases| phases.into_iter().flatten().collect())
}

fn mask_counts() -> impl Strategy<Value = u64> {
    prop_oneof![Just(1), Just(3), Just(64)]
}

/// Runs a script on a queue and on a list. The queues share method names but no trait.
macro_rules! check_against_list {
    ($queue:expr, $script:expr, $accepts:expr, $key_of:expr) => {{
        let (mut queue, mut list) = ($queue, Vec::new());
        for (id, step) in $script.into_iter().enumerate() {
            match step {
                Step::Push(stored) => {
                    queue.push(stored, id);
                    list.push((stored, id));
                }
                Step::Peek(sought) | Step::Take(sought) => {
                    let position = list.iter().position(|&(stored, _)| $accepts(stored, sought));
                    let found = queue.find(sought);
                    prop_assert_eq!(found.map(|key| *queue.get(key)), position.map(|at| list[at].1));
                    if let (Step::Take(_), Some(key), Some(at)) = (step, found, position) {
                        prop_assert_eq!(queue.remove(key), list.remove(at).1);
                    }
                }
                Step::Remove(_) if list.is_empty() => prop_assert!(queue.is_empty()),
                Step::Remove(which) => {
                    let at = which.index(list.len());
                    let key = $key_of(&mut queue, list[at].1).unwrap();
                    prop_assert_eq!(queue.remove(key), list.remove(at).1);
                }
            }
        }
        for (_, id) in list {
            let key = $key_of(&mut queue, id).unwrap();
            prop_assert_eq!(queue.remove(key), id);
        }
        prop_assert!(queue.is_empty());
    }};
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn posted_equals_a_list(script in mask_counts().prop_flat_map(|masks| scripts(patterns(masks), messages()))) {
        let key_of = |posted: &mut Posted<usize>, id| posted.find_by_cancel_key(id as u64, |&id| id as u64);
        check_against_list!(Posted::default(), script, model_accepts, key_of);
    }

    #[test]
    fn early_equals_a_list(script in mask_counts().prop_flat_map(|masks| scripts(messages(), patterns(masks)))) {
        let key_of = |early: &mut Early<usize>, id| early.iter().find(|(.., found)| **found == id).map(|(key, ..)| key);
        check_against_list!(Early::default(), script, |message, pattern| model_accepts(pattern, message), key_of);
    }
}

fn message(tag: u64) -> MatchBits {
    MatchBits { source: PeerIndex(0), space: SPACE, tag }
}

fn pattern(tag: u64) -> Pattern {
    Pattern { source: None, space: SPACE, tag, ignore: 1 << 63 }
}

/// Passes `tags` through both queues, behind whatever they hold.
fn pass_through(posted: &mut Posted<u64>, early: &mut Early<u64>, tags: impl Iterator<Item = u64> + Clone) {
    for tag in tags.clone() {
        posted.push(pattern(tag), tag);
        early.push(message(tag), tag);
    }
    take(posted, early, tags);
}

fn take(posted: &mut Posted<u64>, early: &mut Early<u64>, tags: impl Iterator<Item = u64>) {
    for tag in tags {
        let keys = (posted.find(message(tag)).unwrap(), early.find(pattern(tag)).unwrap());
        assert_eq!((*posted.get(keys.0), *early.get(keys.1)), (tag, tag));
        assert_eq!((posted.remove(keys.0), early.remove(keys.1)), (tag, tag));
    }
}

fn filled(depth: u64) -> (Posted<u64>, Early<u64>) {
    let (mut posted, mut early) = (Posted::default(), Early::default());
    for tag in 0..depth {
        posted.push(pattern(tag), tag);
        early.push(message(tag), tag);
    }
    (posted, early)
}

#[test]
fn in_order_queues_are_never_indexed() {
    let (mut posted, mut early) = filled(1000);
    take(&mut posted, &mut early, 0..1000);
    assert_eq!((posted.index.capacity(), early.index_capacity()), (0, 0));
}

#[test]
fn receives_stay_on_the_short_path_until_a_message_is_out_of_order() {
    let mut posted = Posted::default();
    let take_next = |posted: &mut Posted<u64>, tag| posted.take_next(message(tag), |&mut id| Some(id));
    // The window slides as it grows, so that the queue wraps round.
    for tag in 0..100 {
        posted.push(pattern(2 * tag), 2 * tag);
        posted.push(pattern(2 * tag + 1), 2 * tag + 1);
        assert_eq!(take_next(&mut posted, tag), Some(tag));
    }
    assert_eq!(take_next(&mut posted, 101), None);
    assert_eq!(posted.take_next(message(100), |_| None::<()>), None);

    let key = posted.find(message(101)).unwrap();
    assert_eq!(posted.remove(key), 101);
    posted.push(pattern(100), 200);
    assert_eq!(take_next(&mut posted, 100), None, "it would overtake the older receive");
    assert!(posted.extract(|_| true).into_iter().eq([100].into_iter().chain(102..=200)));
    posted.push(pattern(0), 0);
    assert_eq!(take_next(&mut posted, 0), Some(0));
}

#[test]
fn stale_links_do_not_pile_up() {
    let (mut posted, mut early) = filled(100);
    for tag in 100..20_000 {
        pass_through(&mut posted, &mut early, tag..=tag);
    }
    assert!(posted.index.capacity() <= 512 && early.index_capacity() <= 512);
}

#[test]
fn a_huge_queue_drained_backwards_gives_its_memory_back() {
    let (mut posted, mut early) = filled(200_000);
    take(&mut posted, &mut early, (0..200_000).rev());
    assert_eq!((posted.index.capacity(), early.index_capacity()), (0, 0));
}

#[test]
fn a_mask_in_steady_use_displaces_idle_ones() {
    let (_, mut early) = filled(100);
    let masked = |ignore: u64| Pattern { source: None, space: SPACE, tag: 99, ignore: ignore << 32 };
    for ignore in 0..20 {
        assert!(early.find(masked(ignore)).is_some());
    }
    assert!(!early.indexes(masked(19)));
    for _ in 0..200 {
        assert!(early.find(masked(19)).is_some());
    }
    assert!(early.indexes(masked(19)));
}

#[test]
fn a_receive_is_found_by_its_cancel_key_without_a_walk() {
    const DEPTH: u64 = 30_000;
    let (mut posted, _) = filled(DEPTH);
    let asked = std::cell::Cell::new(0);
    let key_of = |value: &u64| {
        asked.set(asked.get() + 1);
        *value
    };
    for wanted in (0..DEPTH).rev() {
        let found = posted.find_by_cancel_key(wanted, key_of).unwrap();
        assert_eq!(posted.remove(found), wanted);
        assert_eq!(posted.find_by_cancel_key(wanted, key_of), None);
    }
    assert!(asked.get() < 10 * DEPTH, "{} receives were looked at", asked.get());
}
