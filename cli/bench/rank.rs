//! One rank of `hawser bench`.
//!
//! It writes its address to standard output and reads everyone's from standard input. Rank 0 then writes one line of
//! JSON for each size, or the table of the collectives.

use std::io::{self, Read, Write};

use hawser_transport::{Address, Endpoint, LinkKind, Settings};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::sizes::Sizes;
use super::workload::Pair;
use super::{collectives, cores};
use crate::error::Error;

#[derive(clap::Args)]
pub struct RankOptions {
    link: LinkKind,
    sizes: Sizes,
    rank: usize,
    ranks: usize,
    #[arg(long)]
    cpu: Option<usize>,
    #[arg(long)]
    collectives: bool,
}

pub fn be_rank(options: &RankOptions, settings: Settings) -> Result<(), Error> {
    // A parent that died before this call is noticed below, when no address comes.
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|cause| Error::System("tie a rank to its parent", cause.into()))?;
    if let Some(Err(cause)) = options.cpu.map(cores::pin_to) {
        tracing::warn!("a rank is not pinned to its CPU, so the figures will vary: {cause}");
    }

    let endpoint = Endpoint::with_settings(&settings.with_links(&[options.link]))?;
    let mut out = io::stdout().lock();
    out.write_all(&endpoint.address().to_bytes())?;
    out.flush()?;
    let learn = |_| {
        let mut address = [0; Address::LEN];
        io::stdin().read_exact(&mut address).map_err(|cause| Error::System("learn the ranks' addresses", cause))?;
        Ok(endpoint.insert(&Address::from_bytes(&address)?)?)
    };
    let peers = (0..options.ranks).map(learn).collect::<Result<Vec<_>, Error>>()?;
    if options.collectives {
        collectives::measure(&mut endpoint.group(&peers, 0)?, &options.sizes, |line| writeln!(out, "{line}"))?;
        return Ok(endpoint.close()?);
    }

    let pair = Pair { endpoint: &endpoint, peer: peers[usize::from(options.rank == 0)] };
    for &bytes in &options.sizes.0 {
        if options.rank == 0 {
            serde_json::to_writer(&mut out, &pair.lead(bytes)?).map_err(io::Error::from)?;
            writeln!(out)?;
        } else {
            pair.follow(bytes)?;
        }
    }
    Ok(endpoint.close()?)
}
