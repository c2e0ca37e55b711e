//! The two exchanges that `hawser bench` times. One rank leads and keeps the clock; the other follows.

use std::time::{Duration, Instant};

use hawser_transport::{Completion, Endpoint, Peer, Selector};
use serde::{Deserialize, Serialize};

use crate::error::Error;

const BATCH: Duration = Duration::from_millis(20);
const BATCHES: usize = 5;
/// A stream keeps this many messages in flight, but no more bytes than `WINDOW_BYTES`.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 4 << 20;

/// The number of rounds in the next batch; 0 ends the exchange.
const PLAN: u64 = 0;
const DATA: u64 = 1;
const WINDOW_DONE: u64 = 2;

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub bytes: usize,
    pub latency_seconds: f64,
    pub messages_per_second: f64,
}

pub struct Pair<'e> {
    pub endpoint: &'e Endpoint,
    pub peer: Peer,
}

impl Pair<'_> {
    pub fn lead(&self, bytes: usize) -> Result<Figures, Error> {
        let mut buffers = window(bytes);
        let round_trip = self.time(|round| {
            self.send(&mut buffers[0], round)?;
            self.receive(&mut buffers[0], !round)
        })?;

        let mut requests = Vec::with_capacity(buffers.len());
        let stream = self.time(|round| {
            requests.extend(buffers.drain(..).map(|mut buffer| {
                stamp(&mut buffer, round);
                self.endpoint.start_send(self.peer, DATA, buffer, Completion::Buffered)
            }));
            for (result, buffer) in requests.drain(..).map(|request| request.wait()) {
                result?;
                buffers.push(buffer);
            }
            self.endpoint.recv(self.selector(WINDOW_DONE), &mut [])?;
            Ok(())
        })?;
        Ok(Figures { bytes, latency_seconds: round_trip / 2.0, messages_per_second: buffers.len() as f64 / stream })
    }

    pub fn follow(&self, bytes: usize) -> Result<(), Error> {
        let mut buffers = window(bytes);
        self.obey(|round| {
            self.receive(&mut buffers[0], round)?;
            self.send(&mut buffers[0], !round)
        })?;

        let mut requests = Vec::with_capacity(buffers.len());
        self.obey(|round| {
            requests.extend(buffers.drain(..).map(|buffer| self.endpoint.start_recv(self.selector(DATA), buffer)));
            for (result, buffer) in requests.drain(..).map(|request| request.wait()) {
                result?;
                check(&buffer, round)?;
                buffers.push(buffer);
            }
            Ok(self.endpoint.send(self.peer, WINDOW_DONE, &[])?)
        })
    }

    /// Seconds for one round, in the median batch. Finding a batch's length warms everything up.
    fn time(&self, mut round: impl FnMut(u8) -> Result<(), Error>) -> Result<f64, Error> {
        let mut batch = |rounds: u32| {
            self.endpoint.send(self.peer, PLAN, &rounds.to_le_bytes())?;
            let start = Instant::now();
            (0..rounds).try_for_each(|number| round(number as u8)).map(|()| start.elapsed())
        };
        // The first round pays for the connection and for page faults.
        batch(1)?;
        let mut rounds = 1;
        while batch(rounds)? < BATCH {
            rounds *= 2;
        }
        let mut times = (0..BATCHES).map(|_| batch(rounds)).collect::<Result<Vec<_>, _>>()?;
        batch(0)?;
        times.sort();
        Ok(times[BATCHES / 2].as_secs_f64() / f64::from(rounds))
    }

    fn obey(&self, mut round: impl FnMut(u8) -> Result<(), Error>) -> Result<(), Error> {
        loop {
            let mut plan = [0; 4];
            self.endpoint.recv(self.selector(PLAN), &mut plan)?;
            match u32::from_le_bytes(plan) {
                0 => return Ok(()),
                rounds => (0..rounds).try_for_each(|number| round(number as u8))?,
            }
        }
    }

    fn send(&self, buffer: &mut [u8], mark: u8) -> Result<(), Error> {
        stamp(buffer, mark);
        Ok(self.endpoint.send(self.peer, DATA, buffer)?)
    }

    fn receive(&self, buffer: &mut [u8], mark: u8) -> Result<(), Error> {
        self.endpoint.recv(self.selector(DATA), buffer)?;
        check(buffer, mark)
    }

    /// Naming the peer makes a receive fail if the peer dies.
    fn selector(&self, tag: u64) -> Selector {
        Selector::tagged(tag).from(self.peer)
    }
}

/// Not zeroes, which would all be read from the kernel's one zero page.
fn window(bytes: usize) -> Vec<Vec<u8>> {
    vec![vec![0x55; bytes]; (WINDOW_BYTES / bytes.max(1)).clamp(1, WINDOW)]
}

fn stamp(buffer: &mut [u8], mark: u8) {
    if let Some(last) = buffer.len().checked_sub(1) {
        (buffer[0], buffer[last]) = (mark, mark);
    }
}

fn check(buffer: &[u8], mark: u8) -> Result<(), Error> {
    let intact = [buffer.first(), buffer.last()].into_iter().flatten().all(|&end| end == mark);
    if intact { Ok(()) } else { Err(Error::WrongData(buffer.len())) }
}
