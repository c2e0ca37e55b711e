//! What a non-blocking call or a plan keeps of its collective, once the call that gave it has returned.

use std::convert::Infallible;
use std::sync::Arc;

use super::membership::Membership;
use super::memory::Scratch;
use super::schedule::Schedule;
use super::shm::Attachment;
use super::stages::each_stage;
use super::{Block, Blocks, Collective, Transfer, algorithms};

/// A collective with its own copies of its lists.
pub(crate) struct Kept {
    /// It borrows from the two fields below.
    collective: Collective<'static>,
    _blocks: Vec<Block>,
    _transfers: Vec<Transfer>,
}

// SAFETY: it points to its own lists, and to buffers that its caller lets any thread use.
unsafe impl Send for Kept {}

impl Kept {
    #[inline(always)]
    pub fn new(collective: &Collective<'_>) -> Self {
        let (mut own_blocks, mut transfers) = (Vec::new(), Vec::new());
        let mut copy = *collective;
        match &mut copy {
            Collective::ReduceScatter { blocks: Blocks::Varied(list), .. }
            | Collective::Gather { blocks: Blocks::Varied(list), .. }
            | Collective::Scatter { blocks: Blocks::Varied(list), .. }
            | Collective::Allgather { blocks: Blocks::Varied(list), .. } => {
                own_blocks = list.to_vec();
                *list = &own_blocks;
            }
            Collective::Alltoall { sent: Blocks::Varied(sent), received: Blocks::Varied(received), .. } => {
                own_blocks = [*sent, *received].concat();
                (*sent, *received) = own_blocks.split_at(sent.len());
            }
            Collective::Exchange { sends, receives, .. } => {
                transfers = [*sends, *receives].concat();
                (*sends, *receives) = transfers.split_at(sends.len());
            }
            _ => {}
        }
        // SAFETY: a checked collective has no list but those above. They lie on the heap, unchanged while this lives,
        // and `get` lends them for no longer.
        let collective = unsafe { std::mem::transmute::<Collective<'_>, Collective<'static>>(copy) };
        Self { collective, _blocks: own_blocks, _transfers: transfers }
    }

    #[inline(always)]
    pub fn get(&self) -> &Collective<'_> {
        &self.collective
    }
}

/// The stages of a call, some of which run in the host's segment.
pub(crate) struct Parts {
    pub stages: Vec<Part>,
    _scratch: Vec<Scratch>,
}

pub(crate) enum Part {
    Shared(Kept),
    Messages(Schedule),
}

// SAFETY: it points to its own memory, and to buffers that its caller lets any thread use.
unsafe impl Send for Parts {}
// SAFETY: only the one task that runs it at a time reaches any of that memory.
unsafe impl Sync for Parts {}

/// How a call is carried out.
pub(crate) enum Work {
    Messages(Schedule),
    Parts(Box<Attachment>, Arc<Parts>),
}

impl Work {
    /// Works out the stages of a checked call. Those among this host's members run through the `attachment`, if any.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid, for any thread, whenever the work runs.
    pub unsafe fn in_stages(
        membership: &Membership,
        collective: &Collective<'_>,
        attachment: Option<&Attachment>,
    ) -> Self {
        // SAFETY: a schedule gets only the collective's buffers and operator, and scratch memory that the work keeps.
        let new_schedule = || Schedule { is_started: true, ..unsafe { Schedule::new(membership.agreement) } };
        let (mut stages, mut messages, mut scratch) = (Vec::new(), None, Vec::new());
        let Ok(()) =
            each_stage::<Infallible>(&membership.hosts, membership.rank, collective, &mut scratch, |team, stage| {
                if team.is_host && attachment.is_some() {
                    stages.extend(messages.take().map(Part::Messages));
                    stages.push(Part::Shared(Kept::new(stage)));
                } else {
                    algorithms::write(messages.get_or_insert_with(new_schedule), team, stage);
                }
                Ok(())
            });
        let Some(attachment) = attachment.filter(|_| !stages.is_empty()) else {
            let mut schedule = messages.unwrap_or_else(new_schedule);
            schedule.scratch.append(&mut scratch);
            return Self::Messages(schedule);
        };
        stages.extend(messages.map(Part::Messages));
        Self::Parts(Box::new(attachment.duplicate()), Arc::new(Parts { stages, _scratch: scratch }))
    }
}
