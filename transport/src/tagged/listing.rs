//! What is unfinished, for `hawser status` to show.

use foldhash::HashMap;

use super::Tagged;
use crate::types::{Envelope, Pattern, PeerIndex, Sink};

/// A flood from one peer must not hide the messages of others.
const EARLY_PER_PEER: usize = 4;

/// Receives and sends have their cancel keys.
#[derive(Default)]
pub(crate) struct Listing {
    pub receives: Vec<(Pattern, u64)>,
    pub sends: Vec<(PeerIndex, u64)>,
    /// The oldest few from each peer, with their lengths.
    pub early: Vec<(PeerIndex, Envelope, usize)>,
}

impl<S: Sink> Tagged<S> {
    pub fn listing(&self) -> Listing {
        let mut listing = Listing::default();
        let mut listed = HashMap::<PeerIndex, usize>::default();
        for queues in &self.endpoints {
            let receives = queues.posted.iter().map(|(pattern, receive)| (*pattern, S::cancel_key(&receive.context)));
            listing.receives.extend(receives);
            for message in queues.early_messages() {
                let count = listed.entry(message.source.index).or_default();
                *count += 1;
                if *count <= EARLY_PER_PEER {
                    listing.early.push((message.source.index, message.envelope, message.len));
                }
            }
        }
        listing.sends.extend(self.sends.iter().map(|(_, (peer, context))| (*peer, S::cancel_key(context))));
        listing
    }
}
