//! The memory that this process has in a window, and the requests for it that are more than a put or a get.
//!
//! Such a request is a call to the region's service. Its selector holds the [`Update`] and a number of [`Vector`]s,
//! which begin the input. With none, the bytes are one run at the call's address.

use std::ptr::NonNull;

use hawser_transport::RefusalKind;
use hawser_transport::raw::{Service, SharedSegment};
use zerocopy::FromBytes;

use super::control::{Accumulating, Control};
use super::update::Update;
use crate::mpi::datatype::Vector;

/// The addresses of a member's process that others may name.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub start: usize,
    pub len: usize,
}

impl Bounds {
    pub const EVERYWHERE: Self = Self { start: 0, len: usize::MAX };

    #[inline(always)]
    pub fn contain(self, address: usize, len: usize) -> bool {
        address.checked_sub(self.start).is_some_and(|offset| offset <= self.len && len <= self.len - offset)
    }

    /// The bytes of `vector`, if they all lie within the bounds.
    #[inline(always)]
    fn measure(self, vector: &Vector) -> Option<usize> {
        let to_last = isize::try_from(vector.count.checked_sub(1)?).ok()?.checked_mul(vector.stride)?;
        let ends = [vector.address, vector.address.checked_add_signed(to_last)?];
        let is_within = vector.len > 0 && ends.iter().all(|&block| self.contain(block, vector.len));
        vector.len.checked_mul(vector.count).filter(|_| is_within)
    }
}

/// The segment that the members on one host share. It begins with a [`Control`] for each of them.
pub struct HostSegment {
    pub mapping: SharedSegment,
    pub members: usize,
}

impl HostSegment {
    pub fn control(&self, place: usize) -> NonNull<Control> {
        assert!(place < self.members);
        NonNull::new(self.mapping.start().cast::<Control>().wrapping_add(place)).expect("a mapping is not at null")
    }
}

pub struct Exposure {
    segment: HostSegment,
    /// This member's among those on its host.
    place: usize,
    bounds: Bounds,
}

impl Exposure {
    /// # Safety
    ///
    /// The segment has room for its members' controls. While the exposure is a region's service, peers may read and
    /// write whatever they name within `bounds`.
    pub unsafe fn new(segment: HostSegment, place: usize, bounds: Bounds) -> Self {
        Self { segment, place, bounds }
    }

    pub fn segment(&self) -> &HostSegment {
        &self.segment
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: it lies in the mapping, which `self` keeps.
        unsafe { self.segment.control(self.place).as_ref() }
    }

    pub fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// Applies a peer's update, unless it is out of bounds or its lengths disagree.
    #[inline(always)]
    pub fn update(
        &self,
        _: &Accumulating<'_>,
        update: Update,
        vectors: &[Vector],
        input: &[u8],
        output: &mut [u8],
    ) -> Option<()> {
        let len = vectors.iter().try_fold(0usize, |sum, vector| sum.checked_add(self.bounds.measure(vector)?))?;
        let must_fetch = matches!(update, Update::Keep | Update::SwapIfEqual);
        if len.checked_mul(update.inputs())? != input.len()
            || (output.len() != len && (must_fetch || !output.is_empty()))
        {
            return None;
        }
        // SAFETY: the bytes lie within the bounds, the lengths agree, and the buffers are no part of a window.
        unsafe { update.apply(vectors, 0, input, output) };
        Some(())
    }
}

#[inline(always)]
pub fn selector(update: Update, vectors: u8) -> u32 {
    let [kind, reduction, datatype] = update.encode();
    u32::from_le_bytes([kind, reduction, datatype, vectors])
}

impl Service for Exposure {
    fn serve(&self, address: u64, selector: u32, input: &[u8], output: &mut [u8]) -> Result<(), RefusalKind> {
        let [update @ .., count] = selector.to_le_bytes();
        let update = Update::decode(update).ok_or(RefusalKind::NoRight)?;
        let accumulating = self.control().accumulate();
        let served = if count == 0 {
            let len = if output.is_empty() { input.len() } else { output.len() };
            self.update(&accumulating, update, &[Vector::run(address as usize, len)], input, output)
        } else {
            input.split_at_checked(usize::from(count) * size_of::<Vector>()).and_then(|(list, input)| {
                let read = |bytes| Vector::read_from_bytes(bytes).ok();
                let vectors: Vec<_> = list.chunks(size_of::<Vector>()).map(read).collect::<Option<_>>()?;
                self.update(&accumulating, update, &vectors, input, output)
            })
        };
        served.ok_or(RefusalKind::OutOfBounds)
    }
}
