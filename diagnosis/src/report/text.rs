//! The report, for a terminal.

use super::{CollectiveTotal, Report, Traffic};
use crate::words::{bytes, count, number};

const SHOWN_CALLS: usize = 10;

impl Report {
    /// Paragraphs, each with its line break.
    pub fn to_text(&self) -> String {
        let paragraphs = [self.summary(), self.call_table(), self.size_table(), self.collective_table(), self.totals()];
        let paragraphs = paragraphs.iter().filter(|lines| !lines.is_empty());
        paragraphs.map(|lines| lines.join("\n") + "\n").collect::<Vec<_>>().join("\n")
    }

    fn summary(&self) -> Vec<String> {
        let (ranks, percent) = (count(self.ranks.len(), "rank"), 100.0 * self.mpi_share);
        let mut lines = vec![format!("{ranks} ran for {:.3} s, and spent {percent:.0}% of that in MPI.", self.seconds)];
        lines.extend((self.ranks.len() > 1).then(|| self.verdict.clone()));
        lines
    }

    fn call_table(&self) -> Vec<String> {
        let heading = format!(
            "{:<26}{:>15}{:>8}{:>16}   most at one rank",
            "Costliest calls", "seconds a rank", "share", "calls"
        );
        let rows = self.calls.iter().take(SHOWN_CALLS).map(|call| {
            let (percent, calls) = (100.0 * call.seconds / self.seconds, number(call.calls));
            let most = format!("{:.6} s at rank {}", call.most_seconds, call.most_at_rank);
            format!("{:<26}{:>15.6}{percent:>7.1}%{calls:>16}   {most}", call.name, call.seconds)
        });
        table(heading, rows.collect())
    }

    fn size_table(&self) -> Vec<String> {
        let all: u64 = self.message_sizes.iter().map(|size| size.messages).sum();
        let rows = self.message_sizes.iter().map(|size| {
            let range = match size.most_bytes {
                0 | 1 => bytes(size.most_bytes),
                most => format!("{} to under {}", bytes(size.least_bytes), bytes(most + 1)),
            };
            format!("{range:<26}{:>15}{:>7.1}%", number(size.messages), 100.0 * size.messages as f64 / all as f64)
        });
        table(format!("{:<26}{:>15}{:>8}", "Message sizes", "messages", "share"), rows.collect())
    }

    fn collective_table(&self) -> Vec<String> {
        let title = format!("Collectives of {}", count(self.ranks.len(), "rank"));
        let heading = format!("{title:<26}{:>12}{:>12}{:>16}{:>15}", "calls", "by Hawser", "bytes", "seconds a rank");
        let rows = self.collectives.iter().map(|CollectiveTotal { name, calls, carried, bytes }| {
            let seconds = self.calls.iter().find(|call| call.name == *name).map_or(0.0, |call| call.seconds);
            format!("{name:<26}{calls:>12}{carried:>12}{bytes:>16}{seconds:>15.6}")
        });
        table(heading, rows.collect())
    }

    fn totals(&self) -> Vec<String> {
        let Traffic { messages, one_sided, resends, failovers, bytes_by_link } = &self.traffic;
        let links = ["shm", "verbs", "tcp"].map(|link| format!("{link} {}", bytes_by_link[link]));
        vec![
            format!("Messages that Hawser carried: {messages}"),
            format!("One-sided operations that Hawser carried: {one_sided}"),
            format!("Bytes that Hawser sent, by link: {}", links.join(", ")),
            format!("Resends: {resends}. Failovers: {failovers}."),
        ]
    }
}

/// With no rows it has no heading either.
fn table(heading: String, mut rows: Vec<String>) -> Vec<String> {
    if !rows.is_empty() {
        rows.insert(0, heading);
    }
    rows
}
