//! Which sockets a pass looks at, and how often.
//!
//! While one stream has all the traffic it is read directly, which saves asking `epoll` first. A process whose peers
//! are all on shm makes no system call until the engine asks for a thorough pass.

use std::mem;

use super::Adapter;
use crate::cm::Managers;
use crate::engine::Handler;
use crate::link::Pipe;
use crate::types::{EpId, Ready, Token};

/// With rings to poll, sockets get one pass in this many.
const RING_PASSES: u64 = 32;
/// The reads in a row that make a stream the favourite.
const STREAK: u32 = 4;
/// With a favourite, one look in this many is at all sockets.
const DIRECT_READS: u32 = 8;

#[derive(Default)]
pub(super) struct Sockets {
    streams: usize,
    /// The stream that was last read, and how many times in a row.
    latest: Option<(EpId, u32)>,
    looks: u32,
    ready: Vec<Ready>,
}

impl Sockets {
    pub fn add_stream(&mut self) {
        self.streams += 1;
    }

    pub fn remove_stream(&mut self, ep: EpId) {
        self.streams -= 1;
        self.latest.take_if(|(latest, _)| *latest == ep);
    }

    fn note_read(&mut self, ep: EpId) {
        let streak = self.latest.filter(|(latest, _)| *latest == ep).map_or(0, |(_, streak)| streak);
        self.latest = Some((ep, STREAK.min(streak + 1)));
    }
}

impl Adapter {
    #[inline(always)]
    pub(super) fn sockets_are_due(&self) -> bool {
        (self.sockets.streams > 0 || self.managers.is_handshaking())
            && (!self.rings.any_polled() || self.resources.pass.is_multiple_of(RING_PASSES))
    }

    #[inline(never)]
    pub(super) fn poll_sockets(&mut self, handler: &mut impl Handler) -> bool {
        self.sockets.looks = (self.sockets.looks + 1) % DIRECT_READS;
        match self.sockets.latest {
            Some((ep, STREAK)) if self.sockets.looks != 0 => {
                self.serve(ep, |pair, resources| pair.receive(resources, handler))
            }
            _ => self.poll_all_sockets(handler),
        }
    }

    pub(super) fn poll_all_sockets(&mut self, handler: &mut impl Handler) -> bool {
        let mut ready = mem::take(&mut self.sockets.ready);
        self.resources.net.ready(&mut ready);
        let worked = !ready.is_empty();
        for Ready { token, readable, writable } in ready.drain(..) {
            match token {
                Token::Listener(psp) => self.with_managers(|cm, resources| cm.serve_listener(resources, psp)),
                Token::Handshake(id) => self.with_managers(|cm, resources| cm.serve_handshake(resources, id, writable)),
                Token::VerbsManager => self.with_managers(Managers::serve_verbs_manager),
                Token::Device => self.serve_device(),
                Token::Endpoint(ep) => self.serve_socket(ep, readable, writable, handler),
            }
        }
        self.sockets.ready = ready;
        worked
    }

    fn serve_socket(&mut self, ep: EpId, readable: bool, writable: bool, handler: &mut impl Handler) {
        let mut streamed = false;
        self.serve(ep, |pair, resources| {
            if writable && let Pipe::Stream(pipe) = &mut pair.pipe {
                pipe.unblock(&mut resources.net)?;
            }
            streamed = readable && pair.receive(resources, handler)?;
            Ok(true)
        });
        if streamed {
            self.sockets.note_read(ep);
        }
    }
}
