//! Finds hosts that have gone silent while bytes are on their way to them.
//!
//! TCP's keep-alive covers only idle streams, and its retransmissions go on for a quarter of an hour.
//! `TCP_USER_TIMEOUT` would shorten that, but it also condemns a stopped process whose window is full.

use std::time::Duration;

use super::{Adapter, Alarm};
use crate::cm::scm::{Failure, Input};
use crate::link::{End, Pipe};
use crate::os::Socket;
use crate::settings::Settings;
use crate::types::DtoError;

/// How often streams are looked at within the limit.
const LOOKS: u32 = 6;

pub(super) struct Silence {
    pub limit: Duration,
    /// Whether an `Alarm::Silence` is set.
    is_watched: bool,
}

impl Default for Silence {
    fn default() -> Self {
        Self { limit: Settings::default().host_timeout, is_watched: false }
    }
}

impl Adapter {
    /// A TCP stream has been opened.
    pub(super) fn watch_for_silence(&mut self) {
        if self.resources.net.is_real() && !std::mem::replace(&mut self.silence.is_watched, true) {
            self.set_alarm(self.now().saturating_add(self.silence.limit / LOOKS), Alarm::Silence);
        }
    }

    pub(super) fn end_silent_streams(&mut self) {
        let limit = self.silence.limit;
        let (mut any, mut ended) = (!self.handshakes.is_empty(), Vec::new());
        let is_silent = |socket: &Socket| socket.silence().is_some_and(|time| time >= limit - limit / LOOKS);
        for (ep, endpoint) in &mut self.endpoints {
            if let Some(Pipe::Stream(pipe)) = endpoint.connection().map(|connection| &connection.pair.pipe) {
                any = true;
                ended.extend(is_silent(pipe.socket()).then_some(ep));
            }
        }
        let why = || format!("its host has gone silent; HAWSER_HOST_TIMEOUT allows {} s", limit.as_secs());
        for ep in ended {
            self.end_connection(ep, End::remote(DtoError::Transport, why()));
        }
        let stalled = self.handshakes.iter().filter(|(_, handshake)| handshake.socket().is_some_and(is_silent));
        for id in stalled.map(|(id, _)| id).collect::<Vec<_>>() {
            self.step(id, Input::Failed(Failure::Passing(why())));
        }
        self.silence.is_watched = false;
        if any {
            self.watch_for_silence();
        }
    }
}
