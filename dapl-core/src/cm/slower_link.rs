//! The warning that a peer is reached over a slower link than it should be.

use std::collections::HashSet;
use std::fmt::Display;
use std::net::IpAddr;

/// Warns once for each host, however many ranks it has.
#[derive(Default)]
pub(super) struct SlowerLinkWarnings {
    warned_of: HashSet<IpAddr>,
}

impl SlowerLinkWarnings {
    pub fn warn(&mut self, host: IpAddr, link: impl Display, cause: &str) {
        if self.warned_of.insert(host) {
            tracing::warn!("{host} is reached over {link}, which is slower, since {cause}");
        }
    }
}
