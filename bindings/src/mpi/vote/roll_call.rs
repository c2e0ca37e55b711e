//! Finds out whether every rank has this library, without a call that one which lacks it would have to answer.
//!
//! 1. Rank 0 posts that the roll is open. A rank that does not see that by the deadline gives up.
//! 2. Each other rank then posts that it is present, and from there on waits for the verdict however long it takes.
//! 3. Rank 0 posts yes once it has seen them all, or no at the deadline.
//!
//! So a yes means that no rank has given up, and every rank that waits knows that rank 0 will answer.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use hawser_transport::bootstrap::Board;

use super::{Voter, board};
use crate::mpi::abi::Handle;
use crate::mpi::interface;

/// Ranks leave the host's start together, so this need only cover a busy machine, and the launcher's time per rank.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_PER_RANK: Duration = Duration::from_millis(5);

pub struct Failed {
    pub why: String,
    /// Whether this rank is the one to say it.
    pub is_speaker: bool,
}

pub fn take(voter: Voter, errors_return: Handle) -> Result<(), Failed> {
    if voter.size == 1 {
        return Ok(());
    }
    let no_board = || Failed {
        why: "its launcher gives the ranks no way to learn whether they all have Hawser".into(),
        is_speaker: voter.rank == 0,
    };
    let mut roll =
        Roll { board: board::find(voter, errors_return).ok_or_else(no_board)?, voter, start: Instant::now() };
    let outcome = if voter.rank == 0 { roll.call() } else { roll.answer() };
    outcome.ok_or_else(no_board)?
}

struct Roll {
    board: Box<dyn Board>,
    voter: Voter,
    start: Instant,
}

/// Releases may exchange different ballots, so a rank of another one counts as absent.
fn key(name: &str) -> String {
    format!("hawser-{}-{name}", env!("CARGO_PKG_VERSION"))
}

fn absent(rank: impl std::fmt::Display) -> String {
    format!("rank {rank} did not answer in time; it may have been started without Hawser's library in LD_PRELOAD")
}

impl Roll {
    fn deadline(&self) -> Duration {
        PATIENCE + PATIENCE_PER_RANK * self.voter.size as u32
    }

    /// Polls for what `rank` posts. Pauses grow with the wait and with the job, to spare the launcher.
    fn wait_for(&mut self, rank: usize, name: &str, deadline: Option<Duration>) -> Option<String> {
        let shortest = Duration::from_micros(50) * self.voter.size.min(2000) as u32;
        loop {
            let is_last_try = deadline.is_some_and(|deadline| self.start.elapsed() > deadline);
            let value = self.board.read(rank, &key(name));
            if value.is_some() || is_last_try {
                return value;
            }
            thread::sleep((self.start.elapsed() / 8).clamp(shortest, Duration::from_millis(200)));
        }
    }

    /// Rank 0's part. `None` if the board takes no post.
    fn call(&mut self) -> Option<Result<(), Failed>> {
        // A name server may outlive jobs, so the later names are made unique.
        let nonce = format!("{:x}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u32);
        self.board.post(&key("open"), &nonce).then_some(())?;
        let deadline = Some(self.deadline());
        let missing =
            (1..self.voter.size).find(|&rank| self.wait_for(rank, &format!("{nonce}-{rank}"), deadline).is_none());
        let verdict = missing.map_or("yes".into(), |rank| rank.to_string());
        if !self.board.post(&key(&nonce), &verdict) {
            interface::say("hawser: the launcher would not pass on the job's decision, so the job ends\n");
            std::process::exit(1);
        }
        Some(missing.map_or(Ok(()), |rank| Err(Failed { why: absent(rank), is_speaker: true })))
    }

    /// Another rank's part. `None` if the board takes no post.
    fn answer(&mut self) -> Option<Result<(), Failed>> {
        let rank = self.voter.rank;
        self.board.post(&key(&format!("started-{rank}")), "yes").then_some(())?;
        let Some(nonce) = self.wait_for(0, "open", Some(self.deadline())) else {
            // The lowest rank with this library speaks, as far as a look at the nearest few can tell.
            let mut below = (1..rank).rev().take(4);
            let is_speaker = !below.any(|lower| self.board.read(lower, &key(&format!("started-{lower}"))).is_some());
            return Some(Err(Failed { why: absent(0), is_speaker }));
        };
        // If this fails, rank 0 answers no.
        self.board.post(&key(&format!("{nonce}-{rank}")), "present");
        match self.wait_for(0, &nonce, None) {
            Some(verdict) if verdict != "yes" => Some(Err(Failed { why: absent(verdict), is_speaker: false })),
            _ => Some(Ok(())),
        }
    }
}
