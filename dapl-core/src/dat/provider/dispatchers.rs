//! The producing ends of an IA's EVDs, and the reporting of overflow.

use slotmap::SlotMap;

use crate::engine::CrId;
use crate::evd::Producer;
use crate::{Completion, ConnectionEvent, DeviceEvent, EpId, Error, EvdId, PeerId};

/// An [`Event`](crate::Event) as the ring holds it: with no handle, which would keep its own IA alive.
pub(in crate::dat) enum Entry {
    Completion(Completion),
    Request(Request),
    Connection { ep: EpId, event: ConnectionEvent },
    Peer { ep: EpId, peer: PeerId, event: ConnectionEvent },
    Overflow { evd: EvdId },
    Device(DeviceEvent),
}

#[derive(Debug)]
pub(in crate::dat) struct Request {
    pub cr: CrId,
    pub qualifier: u16,
    pub is_datagram: bool,
    pub private_data: Vec<u8>,
}

#[derive(Default)]
pub(in crate::dat) struct Dispatchers {
    rings: SlotMap<EvdId, Dispatcher>,
    async_evd: EvdId,
}

struct Dispatcher {
    producer: Producer<Entry>,
    /// The last event was lost. A run of losses is reported once, and on the async EVD it never ends.
    overflowing: bool,
}

impl Dispatchers {
    pub fn insert(&mut self, producer: Producer<Entry>) -> EvdId {
        self.rings.insert(Dispatcher { producer, overflowing: false })
    }

    pub fn remove(&mut self, evd: EvdId) {
        self.rings.remove(evd);
    }

    pub fn report_to(&mut self, async_evd: EvdId) {
        self.async_evd = async_evd;
    }

    pub fn resize(&mut self, evd: EvdId, capacity: usize) -> Result<(), Error> {
        let resized = self.rings[evd].producer.resize(capacity);
        resized.map_err(|_| Error::InvalidState("the EVD holds more events than the new capacity; dequeue some first"))
    }

    /// Why `evd` will never deliver another event, if that is so.
    pub fn fault<T>(&self, evd: EvdId) -> Option<Result<T, Error>> {
        let unusable = evd == self.async_evd && self.rings[evd].overflowing;
        unusable.then_some(Err(Error::InvalidState("the async EVD overflowed, so errors have gone unreported")))
    }

    pub fn post_async(&mut self, entry: Entry) {
        self.post(self.async_evd, entry);
    }

    /// Queues `entry`, and tells whether there was room.
    pub fn post(&mut self, evd: EvdId, entry: Entry) -> bool {
        // The async EVD goes with the last `Ia` handle, which other objects may outlive.
        let Some(ring) = self.rings.get_mut(evd) else { return false };
        let was_overflowing = ring.overflowing;
        if was_overflowing && evd == self.async_evd {
            return false;
        }
        ring.overflowing = ring.producer.push(entry).is_err();
        if !ring.overflowing {
            return true;
        }
        if !was_overflowing {
            let capacity = ring.producer.capacity();
            tracing::warn!("an EVD of {capacity} events is full and is losing events; enlarge it or dequeue sooner");
            self.post_async(Entry::Overflow { evd });
        }
        false
    }
}
