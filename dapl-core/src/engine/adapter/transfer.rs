//! Data transfer operations.

use super::endpoint::Endpoint;
use super::{Adapter, EpId};
use crate::link::qp::{Granter, QueuePair, Request};
use crate::link::{End, Grant, Head, Pipe, Resources};
use crate::os::crowding::is_crowded;
use crate::types::{Atomic, Buffer, DtoError, Error, Event, Privileges, RemoteBuffer, Rights};

/// What became of a [`send`](Adapter::send).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// The buffer is free, and no event follows.
    Now,
    /// An [`Event::Completion`] will free the buffer.
    Later,
}

impl Adapter {
    /// Sends a message of up to 16 KiB if it can go straight into a shm ring, and says whether it did.
    #[inline(always)]
    pub fn try_inject(&mut self, ep: EpId, head: Head, body: &Buffer) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return false };
        let Some(connection) = endpoint.connection() else { return false };
        let Some(pipe) = connection.pair.idle_shm() else { return false };
        pipe.try_write_message(&mut self.resources.bounce, head, body)
    }

    /// Sends a message with no completion, copying what cannot leave at once. On an endpoint that is not connected
    /// the message is dropped.
    #[inline(always)]
    pub fn inject(&mut self, ep: EpId, head: Head, body: &Buffer) {
        self.post(
            ep,
            None,
            #[inline(always)]
            |pair, resources| pair.inject(resources, head, body),
        );
    }

    /// Sends a message that completes as soon as its buffer is free.
    #[inline(always)]
    pub fn send(&mut self, ep: EpId, head: Head, body: Buffer, cookie: u64) -> Sent {
        match self.post(
            ep,
            Some(cookie),
            #[inline(always)]
            |pair, resources| pair.send(resources, head, body, cookie),
        ) {
            Some(true) => Sent::Now,
            _ => Sent::Later,
        }
    }

    /// Sends a message that completes when the peer's handler has taken it.
    ///
    /// This, [`write`](Self::write), [`read`](Self::read) and [`pull`](Self::pull) complete in the order of posting.
    /// On an endpoint that is not connected they are flushed.
    #[inline(always)]
    pub fn send_confirmed(&mut self, ep: EpId, head: Head, body: Buffer, cookie: u64) {
        self.request(ep, Request::Send(head), body, cookie);
    }

    /// Writes `source` to the peer's registered memory.
    #[inline(always)]
    pub fn write(&mut self, ep: EpId, source: Buffer, RemoteBuffer { key, address }: RemoteBuffer, cookie: u64) {
        self.request(ep, Request::Write { key, address, immediate: None }, source, cookie);
    }

    /// As [`write`](Self::write), but `source` is free when this returns.
    #[inline(always)]
    pub fn write_copy(&mut self, ep: EpId, source: &Buffer, RemoteBuffer { key, address }: RemoteBuffer, cookie: u64) {
        // SAFETY: the queue pair sends or copies the bytes of this kind of request before it returns.
        self.request(ep, Request::WriteCopy { key, address }, unsafe { source.alias() }, cookie);
    }

    /// As [`write`](Self::write), and then gives `immediate` to the peer's handler.
    pub fn write_with_immediate(&mut self, ep: EpId, source: Buffer, to: RemoteBuffer, immediate: u32, cookie: u64) {
        self.request(
            ep,
            Request::Write { key: to.key, address: to.address, immediate: Some(immediate) },
            source,
            cookie,
        );
    }

    /// Changes a word of the peer's registered memory, and puts its earlier value in `result`, which is 8 bytes.
    pub fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        result: Buffer,
        RemoteBuffer { key, address }: RemoteBuffer,
        cookie: u64,
    ) {
        self.request(ep, Request::Atomic { key, address, atomic }, result, cookie);
    }

    /// Fills `destination` from the peer's registered memory.
    #[inline(always)]
    pub fn read(&mut self, ep: EpId, destination: Buffer, RemoteBuffer { key, address }: RemoteBuffer, cookie: u64) {
        self.request(ep, Request::Read { key, address }, destination, cookie);
    }

    /// Offers `source` to the peer. `cookie` completes once the peer has pulled it, or is flushed with the connection.
    pub fn grant(&mut self, ep: EpId, source: Buffer, cookie: u64) -> Grant {
        self.latest_grant = ep;
        self.post(ep, Some(cookie), |pair, resources| pair.grant(resources, source, cookie)).unwrap_or([u64::MAX, 0])
    }

    /// Fills `destination` from the start of what the peer granted, and ends the grant.
    pub fn pull(&mut self, ep: EpId, mut destination: Buffer, grant: Grant, cookie: u64) {
        let has_grants =
            |ep| self.endpoints.get_mut(ep).and_then(Endpoint::connection).is_some_and(|open| open.pair.has_grants());
        let is_exchange = [ep, self.latest_grant].into_iter().any(has_grants);
        let granter = if is_exchange || is_crowded() { Granter::Busy } else { Granter::MayBeIdle };
        self.post(ep, Some(cookie), |pair, resources| {
            if !pair.try_pull_directly(resources, grant, granter, &mut destination, cookie) {
                pair.request(resources, Request::Pull { grant }, destination, cookie);
            }
        });
    }

    /// Lets the peers of endpoints in `zone` reach `memory`, which is one run of bytes.
    pub fn register(
        &mut self,
        memory: Buffer,
        zone: u32,
        rights: impl Into<Privileges>,
    ) -> Result<RemoteBuffer, Error> {
        let privileges = rights.into();
        let start =
            memory.contiguous().ok_or_else(|| Error::InvalidParameter("a region is one run of bytes".into()))?;
        let pinned = match self.resources.devices.first() {
            Some(device) if !memory.is_empty() => {
                // SAFETY: the region holds the buffer for longer than the registration.
                let registration = unsafe { device.register(zone, start, memory.len(), privileges) }?;
                Some((registration.remote_key(), registration as _))
            }
            _ => None,
        };
        Ok(RemoteBuffer {
            key: self.resources.regions.insert(memory, zone, privileges, pinned)?,
            address: start.addr() as u64,
        })
    }

    /// Makes a region of zone 0 that no device reaches before [`grant_region`](Self::grant_region), and gives its key.
    ///
    /// It allows no atomics, since a card's are not atomic with a processor's.
    pub fn register_unpinned(&mut self, memory: Buffer, Rights { read, write }: Rights) -> Result<u32, Error> {
        self.resources.regions.insert(memory, 0, Privileges { read, write, atomic: false }, None)
    }

    /// Where the peer of `ep` finds such a region, which is pinned for the connection's device. `None` if it cannot be.
    pub fn grant_region(&mut self, ep: EpId, key: u32) -> Option<RemoteBuffer> {
        let (memory @ (start, _), privileges) = self.resources.regions.get(key)?;
        let key = match &self.endpoints.get_mut(ep)?.connection()?.pair.pipe {
            // Its reads would come as frames, which know no device's keys.
            Pipe::Verbs(pipe) if pipe.read_limits().incoming == 0 => return None,
            // SAFETY: the region holds the buffer until `deregister`, which revokes it on every device.
            Pipe::Verbs(pipe) => unsafe { self.resources.devices.of(pipe).grant_region(key, memory, privileges) }?,
            Pipe::Shm(_) | Pipe::Stream(_) => key,
        };
        if let Some(state) = &mut self.endpoints[ep].path_state {
            state.has_granted = true;
        }
        Some(RemoteBuffer { key, address: start.addr() as u64 })
    }

    /// Afterwards no peer touches the region: a connection that is still using it breaks.
    pub fn deregister(&mut self, key: u32) {
        let uses = |endpoint: &mut Endpoint| endpoint.connection().is_some_and(|open| open.pair.uses_region(key));
        let users: Vec<_> =
            self.endpoints.iter_mut().filter_map(|(ep, endpoint)| uses(endpoint).then_some(ep)).collect();
        for ep in users {
            self.end_connection(
                ep,
                End::local(DtoError::RemoteAccess, "a region was freed during the peer's transfer"),
            );
        }
        let Some((zone, start)) = self.resources.regions.remove(key) else { return };
        for device in self.resources.devices.iter_mut() {
            device.revoke_region(key, start);
            device.deregistered(zone, start);
        }
    }

    #[inline(always)]
    fn request(&mut self, ep: EpId, request: Request, local: Buffer, cookie: u64) {
        self.post(
            ep,
            Some(cookie),
            #[inline(always)]
            |pair, resources| {
                if let Err(local) = pair.try_request_at_once(resources, &request, local, cookie) {
                    pair.request(resources, request, local, cookie);
                }
            },
        );
    }

    /// Runs `post` if the endpoint is connected, and otherwise flushes `cookie`.
    #[inline(always)]
    fn post<T>(
        &mut self,
        ep: EpId,
        cookie: Option<u64>,
        post: impl FnOnce(&mut QueuePair, &mut Resources) -> T,
    ) -> Option<T> {
        match self.endpoints.get_mut(ep)?.connection() {
            Some(connection) if !connection.pair.is_draining() => {
                let outcome = post(&mut connection.pair, &mut self.resources);
                connection.list_if_backlogged(ep, &mut self.backlogged);
                Some(outcome)
            }
            _ => {
                self.flush_cookie(ep, cookie?);
                None
            }
        }
    }

    #[cold]
    fn flush_cookie(&mut self, ep: EpId, cookie: u64) {
        let context = self.endpoints[ep].context;
        self.resources.events.push_back(Event::Completion { context, cookie, status: Err(DtoError::Flushed) });
    }
}
