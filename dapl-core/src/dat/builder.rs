//! The choices that make an endpoint.

use super::provider::{QueueKey, Reporting};
use super::{Ep, Evd, Pz, Srq};
use crate::types::Error;

/// The choices for a new [`Ep`], or for [`Ep::modify`].
///
/// An endpoint with no EVD for a stream cannot post, or connect, what would report there.
#[derive(Clone, Debug)]
#[must_use]
pub struct EpBuilder {
    pub(super) pz: Pz,
    receive: Option<Evd>,
    request: Option<Evd>,
    connection: Option<Evd>,
    release: Option<Evd>,
    srq: Option<Srq>,
    context: u64,
    solicited_wait: bool,
}

impl EpBuilder {
    /// Begins an endpoint in `pz` that has no EVD.
    pub fn new(pz: &Pz) -> Self {
        let (receive, request, connection, release, srq) = Default::default();
        Self { pz: pz.clone(), receive, request, connection, release, srq, context: 0, solicited_wait: false }
    }

    /// Sends the completions of receives to `evd`.
    pub fn receive_evd(self, evd: &Evd) -> Self {
        Self { receive: Some(evd.clone()), ..self }
    }

    /// Sends the completions of sends, reads, writes and atomics to `evd`.
    pub fn request_evd(self, evd: &Evd) -> Self {
        Self { request: Some(evd.clone()), ..self }
    }

    /// Sends connection events to `evd`.
    pub fn connection_evd(self, evd: &Evd) -> Self {
        Self { connection: Some(evd.clone()), ..self }
    }

    /// Follows the end of each connection with an [`Event::Released`](crate::Event::Released) on `evd`.
    pub fn release_evd(self, evd: &Evd) -> Self {
        Self { release: Some(evd.clone()), ..self }
    }

    /// Takes receives from `srq`.
    pub fn srq(self, srq: &Srq) -> Self {
        Self { srq: Some(srq.clone()), ..self }
    }

    /// Has every event of the endpoint carry `context`.
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Leaves a receive [unsignalled](crate::Work::unsignalled) if the message that finds it is not
    /// [solicited](crate::Work::solicited).
    pub fn solicited_wait(self, solicited_wait: bool) -> Self {
        Self { solicited_wait, ..self }
    }

    /// Makes an unconnected endpoint.
    ///
    /// # Errors
    /// If an EVD belongs to another IA, or the SRQ to another protection zone.
    pub fn build(&self) -> Result<Ep, Error> {
        Ep::create(self, |adapter, context, zone| Ok(adapter.create_ep(context, zone)))
    }

    /// The choices as the provider knows them.
    pub(super) fn resolve(&self) -> Result<(Reporting, Option<QueueKey>), Error> {
        let id_for = |evd: &Option<Evd>| evd.as_ref().map(|evd| evd.id_for(&self.pz.engine)).transpose();
        let reporting = Reporting {
            owner: self.pz.owner,
            context: self.context,
            receive: id_for(&self.receive)?,
            request: id_for(&self.request)?,
            connection: id_for(&self.connection)?,
            release: id_for(&self.release)?,
            solicited_wait: self.solicited_wait,
        };
        Ok((reporting, self.srq.as_ref().map(|srq| srq.id_for(&self.pz)).transpose()?))
    }
}
