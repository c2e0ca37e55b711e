//! Two-sided messages: each goes to the oldest receive that matches, or is kept as an *early* message until one does.
//!
//! | File | Job |
//! | --- | --- |
//! | `send` | Sending, also to the endpoint itself, and cancelling a send |
//! | `receive` | Posting, probing and cancelling receives |
//! | `arrival` | Matching a message that arrives, and delivering it |
//! | `queues` | One endpoint's posted receives and early messages |
//! | `multi_recv` | Buffers that take many messages |
//! | `listing` | What is unfinished, for `hawser status` |

mod arrival;
mod listing;
mod multi_recv;
mod queues;
mod receive;
mod send;

use std::collections::BTreeSet;

pub(crate) use listing::Listing;
use queues::{Delivery, EarlyBody, Queues};
pub(crate) use send::SendRequest;
use slab::Slab;

use crate::channel::Channels;
use crate::types::{EndpointId, Error, PeerIndex, Sink};
use crate::wire::DeclineReason;

/// The messages of one domain. It holds the sink, as nearly every completion is its own.
pub(crate) struct Tagged<S: Sink> {
    pub sink: S,
    /// By endpoint index.
    endpoints: Vec<Queues<S::Context>>,
    /// Sends that wait in a channel, by the number in their token.
    sends: Slab<(PeerIndex, S::Context)>,
    /// The peer, cancel key and number of each of those, from a cancel until there are none. Otherwise it is empty.
    sends_by_cancel_key: BTreeSet<(PeerIndex, u64, u32)>,
    /// Receives whose message has matched and is still on its way, by the number in their token.
    deliveries: Slab<Delivery<S::Context>>,
}

impl<S: Sink> Tagged<S> {
    pub fn new(sink: S) -> Self {
        Self {
            sink,
            endpoints: Vec::new(),
            sends: Slab::new(),
            sends_by_cancel_key: BTreeSet::new(),
            deliveries: Slab::new(),
        }
    }

    pub fn add_endpoint(&mut self, id: EndpointId) {
        let index = id.index as usize;
        if self.endpoints.len() <= index {
            self.endpoints.resize_with(index + 1, Queues::vacant);
        }
        self.endpoints[index] = Queues::new(id.serial);
    }

    /// Ends whatever the endpoint still holds. Its channels have been reset.
    pub fn remove_endpoint(&mut self, channels: &mut Channels, id: EndpointId) {
        self.fail_receives(id, &Error::Closed, |_| true);
        self.decline_early_messages(channels, id);
        self.endpoints[id.index as usize] = Queues::vacant();
    }

    /// Drops the early messages of an endpoint that is closing. Senders that wait for them to be received are told.
    pub fn decline_early_messages(&mut self, channels: &mut Channels, id: EndpointId) {
        let Ok(queues) = self.queues(id) else { return };
        for message in queues.take_all_early() {
            let peer = message.source.index;
            match message.body {
                EarlyBody::Stored(body) => {
                    channels.message_consumed(peer, body.cost());
                    channels.decline(peer, body, DeclineReason::Closing);
                }
                EarlyBody::Loopback(_, sender) => self.sink.sent(sender, Err(Error::Closed)),
            }
        }
    }

    /// About how much memory an endpoint's early messages take.
    pub fn early_bytes(&mut self, id: EndpointId) -> usize {
        self.queues(id).map_or(0, |queues| queues.early_bytes())
    }

    /// Whether a posted receive names this peer.
    pub fn awaits(&self, peer: PeerIndex) -> bool {
        let mut receives = self.endpoints.iter().flat_map(|queues| queues.posted.patterns());
        receives.any(|pattern| pattern.source.is_some_and(|source| source.index == peer))
    }

    #[inline(always)]
    fn queues(&mut self, id: EndpointId) -> Result<&mut Queues<S::Context>, Error> {
        match self.endpoints.get_mut(id.index as usize) {
            Some(queues) if queues.serial == id.serial => Ok(queues),
            _ => Err(Error::Closed),
        }
    }
}
