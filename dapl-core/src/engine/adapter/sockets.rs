//! Gives each ready socket to its owner.
//!
//! A process whose peers are all on shm makes no system call until the engine asks for a full pass.

#![deny(unsafe_code)]

use std::mem;

use super::{Adapter, rings};
use crate::cm::Managers;
use crate::engine::Handler;
use crate::link::Pipe;
use crate::link::tcp::Look;
use crate::types::{EpId, Ready, Token};

/// While there are rings to poll, sockets get one pass in this many.
const PASSES_PER_SOCKET_POLL: u64 = 32;

impl Adapter {
    /// Looks at the sockets if they can have something that should not wait for a full pass.
    #[inline]
    pub(super) fn poll_sockets(&mut self, handler: &mut impl Handler) -> bool {
        let is_due = !self.rings.is_polling() || self.resources.pass.is_multiple_of(PASSES_PER_SOCKET_POLL);
        if !is_due || (self.streams.len() | self.rings.parked_on_sockets() == 0 && !self.managers.is_handshaking()) {
            return false;
        }
        let worked = match self.streams.next_look(&self.resources.net) {
            Look::Nothing => false,
            Look::Read(ep) => self.serve(ep, |pair, resources| pair.read_stream(resources, handler)),
            Look::AskEpoll => self.poll_all_sockets(handler),
        };
        if worked {
            self.streams.note_activity();
        }
        worked
    }

    pub(super) fn poll_all_sockets(&mut self, handler: &mut impl Handler) -> bool {
        let mut ready = mem::take(&mut self.ready);
        self.resources.net.ready(&mut ready);
        let worked = !ready.is_empty();
        for Ready { token, readable, writable } in ready.drain(..) {
            match token {
                Token::Listener(psp) => self.with_managers(|cm, resources| cm.serve_listener(resources, psp)),
                Token::Handshake(id) => self.with_managers(|cm, resources| cm.serve_handshake(resources, id, writable)),
                Token::VerbsManager => self.with_managers(Managers::serve_verbs_manager),
                Token::Completions(index) => self.resources.devices[index].acknowledge_completions(),
                Token::Device => self.serve_devices(),
                Token::HostSegment => self.host.membership().into_iter().for_each(|member| member.read_socket()),
                Token::Endpoint(ep) if rings::pipe(self.endpoints.get_mut(ep)).is_some() => {
                    self.serve_ring_socket(ep, handler);
                }
                Token::Endpoint(ep) => self.serve_stream(ep, readable, writable, handler),
            }
        }
        self.ready = ready;
        worked
    }

    fn serve_stream(&mut self, ep: EpId, readable: bool, writable: bool, handler: &mut impl Handler) {
        let mut has_read = false;
        self.serve(ep, |pair, resources| {
            if writable && let Pipe::Stream(pipe) = &mut pair.pipe {
                pipe.unblock(&mut resources.net)?;
            }
            has_read = readable && pair.read_stream(resources, handler)?;
            Ok(true)
        });
        if has_read {
            self.streams.note_read(ep);
        }
    }
}
