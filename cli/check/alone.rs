//! The check of a job of one: two endpoints in this process, on each link in turn.

use std::io::{self, Write};
use std::thread;

use hawser_transport::{Endpoint, Settings};

use super::echo::{self, LONG_PING, PATIENCE, PING, Speed};
use crate::error::Error;
use crate::host::Host;

/// No other ping has its length.
const STOP: &[u8] = &[0];

pub fn check(settings: &Settings) -> Result<(), Error> {
    let (mut out, mut is_healthy) = (io::stdout().lock(), true);
    writeln!(out, "A job of one, on {}. Start it with mpiexec or srun to check several hosts.", Host::this().name)?;
    writeln!(out, "\nlink   latency (us)  bandwidth (MB/s)")?;
    for &link in &settings.links {
        match link.probe(settings).map(|_| measure(&settings.clone().with_links(&[link]))) {
            Ok(Ok(Speed { latency, bandwidth })) => {
                writeln!(out, "{link:<5}{:>14.2}{bandwidth:>18.0}", latency.as_secs_f64() * 1e6)?;
            }
            Ok(Err(cause)) => {
                is_healthy = false;
                writeln!(out, "{link} FAILED: {cause}")?;
            }
            Err(reason) => writeln!(out, "{link} is unavailable: {reason}")?,
        }
    }
    if let Some(port) = Endpoint::with_settings(settings).ok().and_then(|endpoint| endpoint.rdma_port()) {
        writeln!(out, "\nverbs uses {port}")?;
    }
    if is_healthy { Ok(()) } else { Err(Error::CheckFailed) }
}

fn measure(settings: &Settings) -> Result<Speed, hawser_transport::Error> {
    let (near, far) = (Endpoint::with_settings(settings)?, Endpoint::with_settings(settings)?);
    let (peer, itself) = (near.insert(far.address())?, far.insert(far.address())?);
    near.connect_all(&[peer], PATIENCE)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut inbox = vec![0; LONG_PING];
            while let Some(ping) =
                far.recv_timeout(PING, &mut inbox, PATIENCE).ok().filter(|ping| ping.len != STOP.len())
            {
                echo::answer(&far, ping.source);
            }
        });
        let speed = echo::measure(&near, peer);
        far.send(itself, PING, STOP).and(speed)
    })
}
