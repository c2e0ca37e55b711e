//! What `--calls` and `--rank` add.

use std::collections::BTreeMap;
use std::io::{self, Write};

use hawser_diagnosis::words::{bytes, duration, number, printable};
use hawser_diagnosis::{Message, Rank, Ranks, Snapshot};

/// Such as `MPI_Irecv x2, MPI_Waitall`.
fn call_list(calls: &[String]) -> String {
    let run = |run: &[String]| if run.len() == 1 { run[0].clone() } else { format!("{} x{}", run[0], run.len()) };
    calls.chunk_by(String::eq).map(run).collect::<Vec<_>>().join(", ")
}

pub fn write_calls(out: &mut impl Write, snapshot: &Snapshot) -> io::Result<()> {
    let mut callers = BTreeMap::<_, Vec<_>>::new();
    for rank in snapshot.ranks.iter().filter(|rank| !rank.recent_calls.is_empty()) {
        callers.entry(&rank.recent_calls).or_default().push(rank.rank);
    }
    let mut groups: Vec<_> = callers.into_iter().map(|(calls, ranks)| (Ranks::from(ranks), calls)).collect();
    groups.sort();
    writeln!(out, "\n{}", if groups.is_empty() { "No MPI calls are known." } else { "Last calls, oldest first:" })?;
    for (ranks, calls) in groups {
        writeln!(out, "    {} {ranks}: {}", if ranks.len() == 1 { "rank" } else { "ranks" }, call_list(calls))?;
    }
    Ok(())
}

pub fn write_rank(out: &mut impl Write, rank: &Rank) -> io::Result<()> {
    let pid = rank.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    writeln!(out, "\nRank {} ({}{pid}): {}", rank.rank, printable(&rank.host), rank.state.name())?;
    let mut lines = Vec::new();
    for wait in &rank.waits {
        lines.push(format!("in {} for {}", wait.call.as_deref().unwrap_or("a call"), duration(wait.seconds)));
        lines.extend(wait.stack.iter().map(|frame| format!("    {frame}")));
    }
    let listed =
        [("receive from", &rank.receives), ("send to", &rank.sends), ("unmatched message from", &rank.unmatched)];
    for (kind, messages) in listed {
        lines.extend(messages.iter().map(|message| format!("{kind} {}", describe(rank, message))));
    }
    for group in rank.groups.iter().filter(|group| group.calls > 0) {
        let recent: Vec<_> = group.recent.iter().map(|call| call.name.clone()).collect();
        lines.push(format!(
            "collectives on {}, up to number {}: {}",
            group.name,
            number(group.calls),
            call_list(&recent)
        ));
    }
    lines.extend((!rank.recent_calls.is_empty()).then(|| format!("last calls: {}", call_list(&rank.recent_calls))));
    lines.iter().try_for_each(|line| writeln!(out, "    {}", printable(line)))
}

fn describe(rank: &Rank, message: &Message) -> String {
    let peer = message.peer.map(|peer| format!("rank {peer}")).or(message.peer_name.clone());
    let group = rank.groups.iter().find(|group| Some(&group.id) == message.group.as_ref());
    let parts = [
        Some(peer.unwrap_or_else(|| "anyone".into())),
        message.tag.map(|tag| format!("tag {tag}")),
        message.bytes.map(bytes),
        group.map(|group| format!("on {}", group.name)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
