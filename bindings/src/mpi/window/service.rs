//! A member's side of the requests for its memory: the regions that they name, and the checks on them.
//!
//! An accumulate, or an operation on several runs, is a call to a region's service. Its selector holds the [`Update`]
//! and a number of [`Vector`]s, which begin the input. With none, the bytes are one run at the call's address.

use std::ptr;
use std::sync::Arc;

use hawser_transport::raw::Service;
use hawser_transport::{Addressing, Error, RefusalKind, RegionOptions};
use zerocopy::FromBytes;

use super::control::Control;
use super::node::{Neighbour, page_size};
use super::update::Update;
use super::{Bounds, Flavor, Local, Window};
use crate::mpi::datatype::Vector;
use crate::mpi::job;

/// The regions that a member may have for one window.
#[derive(Clone, Copy)]
pub enum Region {
    /// Exactly the window's bytes, for plain puts and gets. A network card can serve these alone.
    Data,
    /// The whole address space, behind the checks of a [`WindowService`].
    Checked,
    /// The word of its lock.
    Lock,
}

impl Region {
    #[inline(always)]
    pub fn key(self, window_key: u64) -> u64 {
        window_key ^ self as u64
    }
}

#[derive(Clone, Copy)]
pub struct WindowService<'a> {
    pub flavor: Flavor,
    pub bounds: Bounds,
    pub control: &'a Control,
    pub own: &'a Neighbour,
}

impl Window {
    /// `local` is this rank's own.
    pub(super) fn own_service<'a>(&self, local: &'a Local) -> WindowService<'a> {
        WindowService { flavor: self.flavor, bounds: self.own().bounds, control: local.control(), own: local.neighbour }
    }
}

impl WindowService<'static> {
    /// Opens the regions that some member may send requests to.
    ///
    /// # Safety
    ///
    /// The bounds are the window's. They and the control stay valid until [`close_regions`] has returned.
    pub unsafe fn open_regions(self, window_key: u64, has_distant_members: bool) -> Result<(), Error> {
        let options = |region: Region| RegionOptions::default().with_key(region.key(window_key));
        let by_address = |region| options(region).with_addressing(Addressing::Virtual);
        job::get().domain.with(|access| {
            if has_distant_members || self.flavor != Flavor::Allocated {
                // SAFETY: the service refuses memory that is not mapped, and members name only what the program offers.
                let key = unsafe { access.register(ptr::null_mut(), usize::MAX, by_address(Region::Checked), 0) }?;
                access.set_service(key, Arc::new(self))?;
            }
            if has_distant_members {
                let (start, lock) = (ptr::with_exposed_provenance_mut(self.bounds.start), self.control.lock.0.as_ptr());
                // SAFETY: the program has offered these bytes.
                unsafe { access.register(start, self.bounds.len, by_address(Region::Data).uncounted(), 0) }?;
                // SAFETY: members use only atomics on the word.
                unsafe { access.register(lock.cast(), size_of::<u64>(), options(Region::Lock), 0) }?;
            }
            Ok(())
        })
    }
}

impl WindowService<'_> {
    /// Whether every block may be touched.
    pub fn admits_vectors(&self, vectors: &[Vector]) -> bool {
        vectors.iter().all(|vector| self.admits_vector(vector))
    }

    fn admits_vector(&self, vector: &Vector) -> bool {
        let span = || {
            let to_last = isize::try_from(vector.count.checked_sub(1)?).ok()?.checked_mul(vector.stride)?;
            let lowest = vector.address.checked_add_signed(to_last.min(0))?;
            Some((lowest, to_last.unsigned_abs().checked_add(vector.len)?))
        };
        let admits = |address: usize, len| self.admits(address as u64, len);
        span().is_some_and(|(lowest, len)| {
            admits(lowest, len) || (0..vector.count).all(|index| admits(vector.block(index), vector.len))
        })
    }

    /// Applies a peer's update, unless it is out of bounds or its lengths disagree.
    #[inline(always)]
    fn update(&self, update: Update, vectors: &[Vector], input: &[u8], output: &mut [u8]) -> Option<()> {
        let bytes = |vector: &Vector| vector.len.checked_mul(vector.count).filter(|&len| len > 0);
        let len = vectors.iter().try_fold(0usize, |sum, vector| sum.checked_add(bytes(vector)?))?;
        let must_fetch = matches!(update, Update::Keep | Update::SwapIfEqual);
        let do_lengths_agree = len.checked_mul(update.inputs())? == input.len()
            && (output.len() == len || (output.is_empty() && !must_fetch));
        if !do_lengths_agree || !self.admits_vectors(vectors) {
            return None;
        }
        let _guard = self.own.lock_accumulates();
        // SAFETY: the bytes have been admitted, the lengths agree, and the buffers are no part of a window.
        unsafe { update.apply(vectors, 0, input, output) };
        Some(())
    }
}

/// Closes a window's memory to the other members.
pub fn close_regions(window_key: u64) {
    for region in [Region::Data, Region::Checked, Region::Lock] {
        // A window has only the regions that it needs.
        let _ = job::get().domain.close_region(region.key(window_key));
    }
}

#[inline(always)]
pub fn selector(update: Update, vectors: u8) -> u32 {
    let [kind, reduction, datatype] = update.encode();
    u32::from_le_bytes([kind, reduction, datatype, vectors])
}

impl Service for WindowService<'_> {
    fn serve(&self, address: u64, selector: u32, input: &[u8], output: &mut [u8]) -> Result<(), RefusalKind> {
        let [update @ .., count] = selector.to_le_bytes();
        let update = Update::decode(update).ok_or(RefusalKind::NoRight)?;
        let served = if count == 0 {
            let len = if output.is_empty() { input.len() } else { output.len() };
            self.update(update, &[Vector::run(address as usize, len)], input, output)
        } else {
            input.split_at_checked(usize::from(count) * size_of::<Vector>()).and_then(|(list, input)| {
                let read = |bytes| Vector::read_from_bytes(bytes).ok();
                let vectors: Vec<_> = list.chunks(size_of::<Vector>()).map(read).collect::<Option<_>>()?;
                self.update(update, &vectors, input, output)
            })
        };
        served.ok_or(RefusalKind::OutOfBounds)
    }

    /// Most hosts let a program reach beyond the memory that it has offered. Only what would crash is refused here.
    fn admits(&self, address: u64, len: usize) -> bool {
        let address = address as usize;
        self.bounds.contain(address, len)
            || (self.flavor != Flavor::Allocated
                && (self.control.attachments.contain(address, len) || is_mapped(address, len)))
    }
}

#[cold]
fn is_mapped(address: usize, len: usize) -> bool {
    let in_page = address % page_size();
    let start = ptr::without_provenance_mut(address - in_page);
    // SAFETY: with this flag the call only checks that the pages are mapped.
    address.checked_add(len).is_some() && unsafe { libc::msync(start, in_page + len, libc::MS_ASYNC) } == 0
}
