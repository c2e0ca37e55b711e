//! How much of a striped body to ask for on each rail, so that all finish together.
//!
//! A rail is asked for no more than it has lately delivered, and for no more than half its share of what is left. So
//! a wrong guess at its rate costs little, and is put right before the end.

use std::time::Duration;

const SHORTEST_PART: usize = 64 << 10;
const LONGEST_PART: usize = 2 << 20;
/// What a rail that has delivered nothing may owe, and what any may.
const FIRST_WINDOW: usize = 2 * SHORTEST_PART;
const WIDEST_WINDOW: usize = 32 << 20;
/// A share up to this long is asked for whole, since further round trips would cost more than they put right.
const WHOLE_SHARE: usize = 1 << 20;
/// About so much of a rail's busy time is remembered.
const MEMORY: Duration = Duration::from_millis(200);
/// A rail that is so many times slower than the fastest adds less than the wrong guesses at its rate cost.
const TOO_SLOW: f64 = 8.0;
/// A rail that has been left out for so long gets one part, in case it has recovered.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// What one rail owes, and what it has delivered.
#[derive(Default)]
pub(super) struct Pace {
    owed: usize,
    /// Since the last call of `measure`.
    fresh: usize,
    delivered: usize,
    busy: Duration,
    measured_at: Duration,
}

impl Pace {
    pub fn asked(&mut self, len: usize, now: Duration) {
        if self.is_due_a_retry(now) {
            self.delivered /= 8;
            self.busy /= 8;
        }
        if self.owed == 0 {
            self.measured_at = now;
        }
        self.owed += len;
    }

    pub fn arrived(&mut self, len: usize) {
        self.owed -= len;
        self.fresh += len;
    }

    /// Takes in what has arrived.
    pub fn measure(&mut self, now: Duration) {
        if self.fresh == 0 {
            return;
        }
        if self.busy > MEMORY {
            self.delivered /= 2;
            self.busy /= 2;
        }
        self.delivered += std::mem::take(&mut self.fresh);
        self.busy += now - self.measured_at;
        self.measured_at = now;
    }

    /// How long it has owed bytes and delivered none.
    pub fn stall(&self, now: Duration) -> Duration {
        if self.owed == 0 { Duration::ZERO } else { now - self.measured_at }
    }

    fn is_due_a_retry(&self, now: Duration) -> bool {
        self.owed == 0 && now - self.measured_at >= RETRY_AFTER
    }

    /// In bytes a second.
    fn rate(&self) -> Option<f64> {
        (self.delivered > 0).then(|| self.delivered as f64 / self.busy.as_secs_f64().max(1e-9))
    }
}

/// Which of the `rails` to ask next, and for how many bytes at most, while so many are `unasked`.
pub(super) fn next_part<'a>(
    rails: impl Iterator<Item = &'a Pace> + Clone,
    unasked: usize,
    now: Duration,
) -> Option<(usize, usize)> {
    let fastest = rails.clone().filter_map(Pace::rate).reduce(f64::max).unwrap_or(1.0);
    let rate = |rail: &Pace| rail.rate().unwrap_or(fastest);
    let total_rate: f64 = rails.clone().map(rate).sum();
    let left = unasked + rails.clone().map(|rail| rail.owed).sum::<usize>();
    rails.enumerate().find_map(|(index, rail)| {
        if rate(rail) * TOO_SLOW < fastest {
            return rail.is_due_a_retry(now).then_some((index, SHORTEST_PART));
        }
        let share = (left as f64 * rate(rail) / total_rate) as usize;
        let window = rail.delivered.clamp(FIRST_WINDOW, WIDEST_WINDOW).min((share / 2).max(share.min(WHOLE_SHARE)));
        let room = window.saturating_sub(rail.owed);
        if room >= (window / 4).clamp(SHORTEST_PART, LONGEST_PART) {
            return Some((index, room.min(LONGEST_PART).min((window / 2).max(SHORTEST_PART))));
        }
        // The fastest always takes a part in the end. A slow one does not if the others would be done sooner.
        let is_of_use = rate(rail) >= fastest || share >= SHORTEST_PART || rail.is_due_a_retry(now);
        (rail.owed == 0 && is_of_use).then_some((index, SHORTEST_PART))
    })
}

/// The seconds that a body of `len` bytes takes on rails with these rates, in bytes a second.
#[cfg(test)]
fn simulate(len: usize, rates: &[f64]) -> f64 {
    let mut rails: Vec<_> = rates.iter().map(|_| Pace::default()).collect();
    let (mut now, mut unasked, mut free_at, mut arrivals) = (0.0, len, vec![0.0_f64; rates.len()], Vec::new());
    loop {
        while let Some((rail, len)) =
            next_part(rails.iter(), unasked, Duration::from_secs_f64(now)).filter(|_| unasked > 0)
        {
            let len = len.min(unasked);
            unasked -= len;
            rails[rail].asked(len, Duration::from_secs_f64(now));
            free_at[rail] = free_at[rail].max(now + 100e-6) + len as f64 / rates[rail];
            arrivals.push((free_at[rail], rail, len));
        }
        arrivals.sort_by(|a, b| b.0.total_cmp(&a.0));
        let Some((time, rail, len)) = arrivals.pop() else { return now };
        now = time;
        rails[rail].arrived(len);
        rails[rail].measure(Duration::from_secs_f64(now));
    }
}

#[test]
fn rails_add_up_in_proportion_and_a_slow_one_does_no_harm() {
    let len = 64 << 20;
    for rates in [&[1e8, 1e8][..], &[1e8, 1e8, 1e6], &[1e6, 1e9, 3e8], &[1e9; 4]] {
        let ideal = len as f64 / rates.iter().sum::<f64>();
        let slowest_first_window = FIRST_WINDOW as f64 / rates.iter().copied().fold(f64::MAX, f64::min);
        let taken = simulate(len, rates);
        assert!(taken < 1.05 * ideal.max(slowest_first_window), "{rates:?}: {taken} s, not {ideal} s");
    }
}
