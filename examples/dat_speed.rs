//! Prints the 8-byte latency and the 1 MiB read bandwidth between two DAT endpoints, each on a thread of its own.
//!
//! `scripts/race-verbs` runs it beside `ib_send_lat` and `ib_read_bw`, and it measures as they do: half the median
//! round trip, and MiB per second with several reads in flight.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use dapl_core::{ConnectionEvent, Ep, Evd, Event, Ia, Lmr, Psp, Pz, RemoteBuffer, Rights, Settings, Target};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUND_TRIPS: usize = 1000;
const READS: usize = 40;
const READS_IN_FLIGHT: usize = 8;
const MIB: usize = 1 << 20;
const SEND: u64 = 0;
const RECEIVE: u64 = 1;
const READ: u64 = 2;

struct Side {
    ia: Ia,
    evd: Evd,
    ep: Ep,
    memory: Lmr,
}

impl Side {
    fn open() -> Result<Self> {
        let ia = Ia::open(&Settings::from_env()?)?;
        let (pz, evd) = (Pz::new(&ia)?, Evd::new(&ia, 64)?);
        let memory = Lmr::with_rights(&pz, MIB, Rights { read: true, write: false })?;
        let side = Self { ep: Ep::new(&pz, &evd)?, ia, evd, memory };
        side.expect_message()?;
        Ok(side)
    }

    fn expect_message(&self) -> Result<()> {
        Ok(self.ep.post_receive(&[self.memory.segment(..8)], RECEIVE)?)
    }

    /// Sends, and posts the next receive while the message travels.
    fn send(&self) -> Result<()> {
        self.ep.post_send(&[self.memory.segment(8..16)], SEND)?;
        self.expect_message()
    }

    fn next(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.evd.dequeue()? {
                return Ok(event);
            }
        }
    }

    fn await_completion(&self, cookie: u64) -> Result<()> {
        loop {
            match self.next()? {
                Event::Completion(done) if done.result.is_ok() && done.cookie == cookie => return Ok(()),
                Event::Completion(done) if done.result.is_ok() => {}
                Event::Connection { event: ConnectionEvent::Established(_), .. } => {}
                other => return Err(format!("{other:?}").into()),
            }
        }
    }
}

fn main() -> Result<()> {
    let (tell, told) = mpsc::channel();
    let server = thread::spawn(move || serve(&tell));
    let (target, remote) = told.recv()?;
    let side = Side::open()?;
    side.ep.connect(&target, &[], None)?;
    side.next()?;
    let link = side.ep.link().ok_or("the connection failed")?;

    let round_trip = |_| {
        let start = Instant::now();
        side.send()?;
        side.await_completion(RECEIVE).map(|()| start.elapsed())
    };
    let mut times = (0..ROUND_TRIPS).map(round_trip).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("{link} latency {:.2} us", times[ROUND_TRIPS / 2].as_secs_f64() * 1e6 / 2.0);

    let start = Instant::now();
    for step in 0..READS + READS_IN_FLIGHT {
        if step >= READS_IN_FLIGHT {
            side.await_completion(READ)?;
        }
        if step < READS {
            side.ep.post_read(&[side.memory.segment(..)], remote, READ)?;
        }
    }
    println!("{link} bandwidth {:.2} MiB/s", READS as f64 / start.elapsed().as_secs_f64());
    drop(side);
    server.join().map_err(|_| "the server panicked")?
}

fn serve(tell: &mpsc::Sender<(Target, RemoteBuffer)>) -> Result<()> {
    let side = Side::open()?;
    let psp = Psp::new(&side.ia, &side.evd, None, None)?;
    tell.send((psp.target().clone(), side.memory.remote()))?;
    let Event::Request(request) = side.next()? else { return Err("expected a request".into()) };
    request.accept(&side.ep, &[])?;
    for _ in 0..ROUND_TRIPS {
        side.await_completion(RECEIVE)?;
        side.send()?;
    }
    while !matches!(side.evd.wait(1, None)?.event, Some(Event::Connection { .. })) {}
    Ok(())
}
