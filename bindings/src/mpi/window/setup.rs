//! What the members of a new window exchange, and their agreement to have Hawser carry it.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use hawser_transport::Error;
use hawser_transport::raw::{Blocks, Collective, Group, SharedSegment};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::attributes::Attributes;
use super::control::Control;
use super::messages::Messages;
use super::node::{self, Block, Node, page_size};
use super::segment::{self, Share};
use super::service::{self, Region, WindowService};
use super::{Bounds, Flavor, Local, Member, Window, placeholder, polling};
use crate::mpi::abi::{self, Handle};
use crate::mpi::communicator::Communicator;
use crate::mpi::request::Ledger;
use crate::mpi::{collective, host, job};

/// The arguments of a call that makes a window.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub flavor: Flavor,
    /// Only of a created window.
    pub base: usize,
    pub size: usize,
    pub unit: usize,
    pub info: Handle,
}

/// What each member tells all the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    base: usize,
    size: usize,
    unit: usize,
    /// Of its block, in the segment that its state names.
    offset: usize,
    /// On its node.
    place: u32,
    state: u32,
}

/// The states of a [`Descriptor`]. In the last two the member is ready.
const FAILED: u32 = 0;
const ARENA_IS_FULL: u32 = 1;
const IN_NODE_SEGMENT: u32 = 2;
const IN_WINDOW_SEGMENT: u32 = 3;

/// A window's shared memory. Each member has a block: a page for its [`Control`], and then any allocated bytes.
#[derive(Default)]
pub struct Storage {
    _block: Option<Block>,
    /// For the members on this node whose arenas had no room.
    segment: Option<SharedSegment>,
}

/// A window in the making.
struct Setup {
    arguments: Arguments,
    rank: usize,
    key: u64,
    group: Group,
    messages: Messages,
    storage: Storage,
}

/// Makes a window with the other members of `comm`. `None` if they have agreed to leave the call to the host.
///
/// # Safety
///
/// The thread is in that call, and so the program offers the memory of a created window.
pub unsafe fn make_window(comm: &Communicator, arguments: Arguments) -> Result<Option<Arc<Window>>, Error> {
    let key = comm.next_child_context();
    let group = collective::make_group(job::get(), &comm.members, key)?;
    let messages = Messages::new(Arc::clone(&comm.members), key);
    let mut setup = Setup { arguments, rank: comm.rank, key, group, messages, storage: Storage::default() };
    // SAFETY: the communicator is live.
    let host_group = abi::get().output(|group| unsafe { host::Comm_group(comm.handle, group) }).map(HostGroup);
    let handle = placeholder::create(arguments.info);
    let node = node::join().inspect_err(explain).ok().filter(|_| handle.is_some() && host_group.is_some());
    match (setup.agree(node), node, handle, host_group) {
        (Ok(Some(members)), Some(node), Some(handle), Some(host_group)) => {
            Ok(Some(Arc::new(setup.into_window(node, handle, host_group, members))))
        }
        (outcome, ..) => {
            service::close_regions(key);
            handle.into_iter().for_each(placeholder::discard);
            outcome.map(|_| None)
        }
    }
}

impl Setup {
    /// Gives the members if all are ready. This one is not if it has no `node`.
    fn agree(&mut self, node: Option<&'static Node>) -> Result<Option<Box<[Member]>>, Error> {
        let mut own = node.map_or_else(Descriptor::new_zeroed, |node| self.take_from_arena(node));
        let mut all = self.allgather(&own)?;
        let least = |all: &[Descriptor]| all.iter().map(|member| member.state).min().unwrap_or(FAILED);
        let Some(node) = node else { return Ok(None) };
        if least(&all) == ARENA_IS_FULL {
            if self.group.local_ranks().iter().any(|&rank| all[rank as usize].state == ARENA_IS_FULL) {
                own = self.share_segment(node, own);
            }
            all = self.allgather(&own)?;
        }
        let member = |(rank, descriptor)| self.member(node, rank, descriptor);
        Ok((least(&all) >= IN_NODE_SEGMENT).then(|| all.iter().enumerate().map(member).collect()))
    }

    fn block_len(&self) -> usize {
        let allocated = if self.arguments.flavor == Flavor::Allocated { self.arguments.size } else { 0 };
        page_size() + allocated.next_multiple_of(page_size())
    }

    fn take_from_arena(&mut self, node: &'static Node) -> Descriptor {
        let Some(block) = node.allocate(self.block_len()) else {
            return Descriptor { state: ARENA_IS_FULL, ..Descriptor::new_zeroed() };
        };
        let offset = block.range.start;
        self.storage._block = Some(block);
        self.expose(node, IN_NODE_SEGMENT, offset)
    }

    /// Gives this member's descriptor, as it now is.
    fn share_segment(&mut self, node: &'static Node, own: Descriptor) -> Descriptor {
        let len = if own.state == ARENA_IS_FULL { self.block_len() } else { 0 };
        let shared = segment::share(&self.messages, self.group.local_ranks(), self.rank, len).inspect_err(explain);
        let Ok(Share { segment, offset }) = shared else { return Descriptor::new_zeroed() };
        node::keep_in_children(segment.start().wrapping_add(offset), len);
        self.storage.segment = Some(segment);
        if len == 0 { own } else { self.expose(node, IN_WINDOW_SEGMENT, offset) }
    }

    /// Where this process has the block of a member on its node.
    fn block(&self, node: &Node, state: u32, offset: usize) -> *mut u8 {
        match &self.storage.segment {
            Some(segment) if state == IN_WINDOW_SEGMENT => segment.start().wrapping_add(offset),
            _ => node.address(offset),
        }
    }

    /// Opens this member's memory to the others, now that it has a block.
    fn expose(&self, node: &'static Node, state: u32, offset: usize) -> Descriptor {
        let Arguments { flavor, base, size, unit, .. } = self.arguments;
        let block = self.block(node, state, offset);
        let base = if flavor == Flavor::Allocated { block.expose_provenance() + page_size() } else { base };
        // SAFETY: the block begins with a control. The service is dropped with the regions, before the block is.
        let control = unsafe { &*block.cast::<Control>() };
        let service = WindowService { flavor, bounds: bounds(flavor, base, size), control, own: node.own() };
        // SAFETY: the regions are closed before the window is freed, or when it is given up.
        let opened = unsafe { service.open_regions(self.key, self.has_distant_members()) }.inspect_err(explain);
        let state = if opened.is_ok() { state } else { FAILED };
        Descriptor { base, size, unit, offset, place: node.place as u32, state }
    }

    fn has_distant_members(&self) -> bool {
        self.group.local_ranks().len() < self.group.size()
    }

    fn allgather(&mut self, own: &Descriptor) -> Result<Vec<Descriptor>, Error> {
        let job = job::get();
        let mut all = vec![Descriptor::new_zeroed(); self.group.size()];
        let (input, output) = (own.as_bytes().as_ptr().into(), all.as_mut_bytes().as_mut_ptr().into());
        let allgather = Collective::Allgather { input, output, blocks: Blocks::Equal(size_of::<Descriptor>()) };
        // SAFETY: the group is this domain's, there is room for each member's descriptor, and any bytes are one.
        job.with_wait_policy(|policy| unsafe { job.domain.collective(&mut self.group, &allgather, policy) })?;
        Ok(all)
    }

    fn member(&self, node: &'static Node, rank: usize, descriptor: &Descriptor) -> Member {
        let &Descriptor { base, size, unit, offset, place, state } = descriptor;
        let flavor = self.arguments.flavor;
        let is_local = self.group.local_ranks().binary_search(&(rank as u32)).is_ok();
        let block = NonNull::new(self.block(node, state, offset)).filter(|_| is_local);
        let neighbour = node.neighbours.get(place as usize);
        let local = block.zip(neighbour).map(|(block, neighbour)| Local { neighbour, control: block.cast() });
        let mapped_base = match flavor {
            Flavor::Allocated => block.map(|block| block.as_ptr().expose_provenance() + page_size()),
            Flavor::Created | Flavor::Dynamic => (rank == self.rank).then_some(base),
        };
        let bounds = bounds(flavor, base, size);
        Member { rank, base, size, unit, bounds, mapped_base, local, epoch: Default::default() }
    }

    fn into_window(self, node: &'static Node, handle: Handle, host_group: HostGroup, members: Box<[Member]>) -> Window {
        let flavor = self.arguments.flavor;
        let uses_mailboxes = flavor != Flavor::Allocated && self.group.local_ranks().len() > 1;
        if uses_mailboxes {
            polling::enable(node);
        }
        // Short naps for every helper thread would slow a crowded node, whose ranks can reach each other without them.
        let next = members[(self.rank + 1) % members.len()].local.as_ref();
        if uses_mailboxes
            && node.is_crowded
            && !self.has_distant_members()
            && next.is_some_and(|next| next.neighbour.pid().is_some())
        {
            job::get().domain.with(|access| access.clear_urgency(Region::Checked.key(self.key)));
        }
        Window {
            handle,
            flavor,
            rank: self.rank,
            key: self.key,
            attributes: Attributes::new(flavor, &members[self.rank]),
            members,
            has_distant_members: self.has_distant_members(),
            uses_mailboxes,
            node,
            _storage: self.storage,
            host_group,
            ledger: Ledger::new(self.group.size()),
            group: Mutex::new(self.group),
            fences: Default::default(),
            messages: self.messages,
            epochs: Default::default(),
            attaching: Mutex::new(()),
            complete_request: job::get().domain.with(|access| access.sink().sent),
            idle_calls: 0.into(),
            is_closed: false.into(),
        }
    }
}

/// The host's allocations are in whole pages too, and programs get away with using the rest of the last.
fn bounds(flavor: Flavor, base: usize, size: usize) -> Bounds {
    Bounds { start: base, len: if flavor == Flavor::Allocated { size.next_multiple_of(page_size()) } else { size } }
}

/// Hawser's own reference to a group of the host's.
pub struct HostGroup(pub Handle);

impl Drop for HostGroup {
    fn drop(&mut self) {
        // SAFETY: the reference is not used again.
        unsafe { host::Group_free(&mut abi::get().store(self.0)) };
    }
}

fn explain(error: &Error) {
    tracing::warn!("a window stays with the MPI: {error}");
}
