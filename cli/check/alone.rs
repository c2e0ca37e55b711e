//! The check of a job of one: two endpoints in this process, on each link in turn.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use hawser_transport::{Endpoint, Settings};

use super::echo::{self, PATIENCE, PING};
use crate::error::Error;
use crate::host::Host;

/// A ping with one byte, rather than none.
const STOP: &[u8] = &[0];

pub fn check(settings: &Settings) -> Result<(), Error> {
    let (mut out, mut is_healthy) = (io::stdout().lock(), true);
    writeln!(out, "A job of one, on {}. Start it with mpiexec or srun to check several hosts.", Host::this().name)?;
    writeln!(out, "\nlink   latency (us)")?;
    for &link in &settings.links {
        match link.probe(settings).map(|_| latency(&settings.clone().with_links(&[link]))) {
            Ok(Ok(latency)) => writeln!(out, "{:<5}{:>14.2}", link.to_string(), latency.as_secs_f64() * 1e6)?,
            Ok(Err(cause)) => {
                is_healthy = false;
                writeln!(out, "{link} FAILED: {cause}")?;
            }
            Err(reason) => writeln!(out, "{link} is unavailable: {reason}")?,
        }
    }
    if is_healthy { Ok(()) } else { Err(Error::CheckFailed) }
}

fn latency(settings: &Settings) -> Result<Duration, hawser_transport::Error> {
    let (near, far) = (Endpoint::with_settings(settings)?, Endpoint::with_settings(settings)?);
    let (peer, itself) = (near.insert(far.address())?, far.insert(far.address())?);
    near.connect_all(&[peer], PATIENCE)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(ping) = far.recv_timeout(PING, &mut [0], PATIENCE).ok().filter(|ping| ping.len == 0) {
                echo::answer(&far, ping.source);
            }
        });
        let latency = echo::latency(&near, peer);
        far.send(itself, PING, STOP).and(latency)
    })
}
