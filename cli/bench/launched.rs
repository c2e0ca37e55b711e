//! `hawser bench` as one rank of a job that something else has started.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use hawser_transport::limits::CONNECT_TIMEOUT;
use hawser_transport::{Collective, Group, Job, Parts};
use indicatif::ProgressBar;

use super::workload::Pair;
use super::{Options, collectives, print_messages};
use crate::error::Error;
use crate::host::Host;
use crate::progress::{self, Regardless};

/// Linux's limit.
const NAME_LEN: usize = 64;

pub fn measure(job: Job, options: &Options) -> Result<(), Error> {
    if options.ranks.is_some() {
        return Err(Error::RanksInJob);
    }
    let mut world = job.world()?;
    let hosts = hosts(&mut world)?;
    if options.collectives {
        let lines = collectives::lines(&options.sizes);
        let mut bar = ProgressBar::hidden();
        if job.rank() == 0 {
            let count = hosts.iter().collect::<HashSet<_>>().len();
            let hosts = if count == 1 { "one host".into() } else { format!("{count} hosts") };
            writeln!(Regardless, "{} ranks on {hosts}\n", job.size())?;
            bar = progress::bar("Measuring", lines);
        }
        collectives::measure(&mut world, &options.sizes, |line| progress::print_step(&bar, &mut Regardless, line))?;
    } else {
        let partner = hosts.iter().position(|host| *host != hosts[0]).unwrap_or(1);
        let pair_with = |rank: usize| Pair { endpoint: job.endpoint(), peer: job.peers()[rank] };
        if job.rank() == 0 {
            writeln!(Regardless, "Rank 0 on {} and rank {partner} on {}", hosts[0].0, hosts[partner].0)?;
            lead(&pair_with(partner), options)?;
        } else if job.rank() == partner {
            options.sizes.0.iter().try_for_each(|&bytes| pair_with(0).follow(bytes))?;
        }
    }
    world.barrier()?;
    drop(world);
    Ok(job.close()?)
}

fn lead(pair: &Pair<'_>, options: &Options) -> Result<(), Error> {
    pair.endpoint.connect_all(&[pair.peer], CONNECT_TIMEOUT)?;
    let link = pair.endpoint.peer_info(pair.peer)?.link.map(|link| link.to_string()).unwrap_or_default();
    print_messages(&link, &options.sizes, options.sizes.0.iter().map(|&bytes| pair.lead(bytes)), &mut Regardless)
}

/// The name of each rank's host, and a number that tells it from others of that name.
fn hosts(world: &mut Group<'_>) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let (host, mut hasher) = (Host::this(), DefaultHasher::new());
    host.hash(&mut hasher);
    let mut own = format!("{:<NAME_LEN$.NAME_LEN$}", host.name).into_bytes();
    own.extend(hasher.finish().to_le_bytes());
    let mut all = vec![0; own.len() * world.size()];
    world.run(Collective::Allgather(Parts::Equal), (&own[..], &mut all[..]))?;
    let read = |entry: &[u8]| (String::from_utf8_lossy(&entry[..NAME_LEN]).trim().into(), entry[NAME_LEN..].into());
    Ok(all.chunks(own.len()).map(read).collect())
}
