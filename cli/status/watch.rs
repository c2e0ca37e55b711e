//! `hawser status --watch`: a view of the job that is drawn again every second.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use console::{Term, truncate_str};
use hawser_diagnosis::words::{bytes, count, duration, number, printable};
use hawser_diagnosis::{Counters, Diagnosis, Rank, Snapshot, State};

use super::{Job, Symbols, write_json};
use crate::error::Error;

const PERIOD: Duration = Duration::from_secs(1);
const BAR_WIDTH: usize = 10;

/// What a rank has done in each second since the last snapshot.
#[derive(Clone, Copy, Default)]
struct Rates {
    waiting: f64,
    sent_bytes: f64,
    received_bytes: f64,
    sent_messages: f64,
}

pub fn watch(out: &mut impl Write, job: &Job, as_json: bool) -> Result<(), Error> {
    let (terminal, mut symbols) = (Term::stdout(), Symbols::default());
    let mut earlier = Snapshot::default();
    loop {
        let began = Instant::now();
        let snapshot = match job.ask() {
            Err(Error::JobEnded) if as_json => return Ok(()),
            Err(Error::JobEnded) => return Ok(writeln!(out, "The job has ended on this host.")?),
            answer => symbols.add_to(answer?),
        };
        if as_json {
            write_json(out, &snapshot)?;
        } else if let Some((height, width)) = terminal.size_checked() {
            let lines = frame(job, &earlier, &snapshot, usize::from(height).saturating_sub(1));
            // Overwriting in one piece does not flicker, as clearing the screen first would.
            let lines: String =
                lines.iter().map(|line| format!("\x1b[K{}\n", truncate_str(line, width.into(), "…"))).collect();
            write!(out, "\x1b[H{lines}\x1b[J")?;
        } else {
            writeln!(out, "{}\n", frame(job, &earlier, &snapshot, usize::MAX).join("\n"))?;
        }
        out.flush()?;
        earlier = snapshot;
        thread::sleep(PERIOD.saturating_sub(began.elapsed()));
    }
}

fn rates(earlier: &Snapshot, rank: &Rank) -> Option<Rates> {
    let has_answered = |rank: &&Rank| rank.counters.seconds > 0.0;
    let before = earlier.ranks.get(rank.rank as usize).filter(|before| before.pid == rank.pid).filter(has_answered)?;
    let (before, after) = (before.counters, rank.counters);
    let seconds = Some(after.seconds - before.seconds).filter(|&seconds| seconds > 0.0)?;
    let rate = |of: fn(&Counters) -> u64| of(&after).saturating_sub(of(&before)) as f64 / seconds;
    // A call that is left to the MPI is not in the counter.
    let longest = rank.waits.first().map_or(0.0, |wait| wait.seconds);
    Some(Rates {
        waiting: ((after.waited_seconds - before.waited_seconds).max(longest) / seconds).clamp(0.0, 1.0),
        sent_bytes: rate(|counters| counters.sent_bytes),
        received_bytes: rate(|counters| counters.received_bytes),
        sent_messages: rate(|counters| counters.sent_messages),
    })
}

fn frame(job: &Job, earlier: &Snapshot, snapshot: &Snapshot, height: usize) -> Vec<String> {
    let mut lines = vec![job.title(snapshot)];
    // Always two, so that the table stays where it is.
    let mut sentences = Diagnosis::of(snapshot).lines.into_iter().map(|line| line.text);
    lines.extend([sentences.next().unwrap_or_default(), sentences.next().unwrap_or_default(), String::new()]);
    let label = if snapshot.has_ranks { "RANK" } else { "PID" };
    lines.push(format!(
        "{label:>7} {:<10} {:<22} {:<15} {:>10} {:>10} {:>10}",
        "HOST", "STATE", "WAITING", "SENT/s", "RECEIVED/s", "MESSAGES/s"
    ));

    let mut rows: Vec<_> = snapshot.ranks.iter().map(|rank| (rank, rates(earlier, rank))).collect();
    let known: Vec<_> = rows.iter().filter_map(|(_, rates)| *rates).collect();
    let sum = |of: fn(&Rates) -> f64| known.iter().map(of).sum::<f64>();
    let total = (!known.is_empty()).then(|| Rates {
        waiting: sum(|rates| rates.waiting) / known.len() as f64,
        sent_bytes: sum(|rates| rates.sent_bytes),
        received_bytes: sum(|rates| rates.received_bytes),
        sent_messages: sum(|rates| rates.sent_messages),
    });
    lines.push(row("all", "", "", total));

    let room = height.saturating_sub(lines.len());
    let hidden = if rows.len() > room { rows.len() - room.saturating_sub(1) } else { 0 };
    // The ranks that wait least are those that the others wait for.
    let percent = |rates: &Option<Rates>| rates.map_or(0, |rates| (100.0 * rates.waiting) as u32);
    rows.sort_by_key(|(rank, rates)| (!rank.state.is_absent(), percent(rates)));
    rows.truncate(rows.len() - hidden);
    rows.sort_by_key(|(rank, _)| rank.rank);
    for (rank, rates) in rows {
        let name = if snapshot.has_ranks { rank.rank } else { rank.pid.unwrap_or(0) };
        lines.push(row(&name.to_string(), &printable(&rank.host), &state(rank), rates));
    }
    lines.extend((hidden > 0).then(|| format!("and {} that wait at least as much", count(hidden, "other"))));
    lines
}

fn state(rank: &Rank) -> String {
    match (rank.state, rank.waits.first()) {
        (State::Waiting, Some(wait)) => {
            format!("{} {}", wait.call.as_deref().unwrap_or("waiting"), duration(wait.seconds))
        }
        (state, _) => state.name(),
    }
}

fn row(name: &str, host: &str, state: &str, rates: Option<Rates>) -> String {
    let start = format!("{name:>7} {:<10} {:<22}", truncate_str(host, 10, "…"), truncate_str(state, 22, "…"));
    let Some(Rates { waiting, sent_bytes, received_bytes, sent_messages }) = rates else { return start };
    let bar = "█".repeat((waiting * BAR_WIDTH as f64).round() as usize);
    let [sent, received] = [sent_bytes, received_bytes].map(|rate| bytes(rate as u64));
    let messages = number(sent_messages.round() as u64);
    format!("{start} {bar:·<BAR_WIDTH$} {:>3.0}% {sent:>10} {received:>10} {messages:>10}", 100.0 * waiting)
}
