//! A frame's header as it travels on verbs, without the high zero bytes of its words.
//!
//! mlx5 delivers up to 32 bytes inside the completion, which saves a bus transfer. A full header would fill that.
//!
//! The first two bytes hold the frame's kind and the widths of four words. Those are the head's three, and then the
//! body's length, or 0 if the whole body is in this send.

#![deny(unsafe_code)]

use crate::link::{Frame, FrameKind, Head};

const PREFIX_LEN: usize = 2;
const KIND_BITS: usize = 4;
const WIDTH_BITS: usize = 3;
/// The width in bytes that each code stands for.
const WIDTHS: [usize; 1 << WIDTH_BITS] = [0, 1, 2, 3, 4, 5, 6, 8];
pub(super) const MAX_LEN: usize = PREFIX_LEN + 4 * size_of::<u64>();

const _: () = assert!(FrameKind::Offloaded as usize <= 1 << KIND_BITS, "every kind that is sent must fit");

pub(super) struct Packed {
    /// Whatever follows the first `len` means nothing.
    pub bytes: [u8; MAX_LEN],
    pub len: usize,
}

pub(super) struct Unpacked {
    pub control: u64,
    pub head: Head,
    /// Of the header.
    pub len: usize,
}

/// The header of a frame whose first send can be `room` bytes long.
#[inline(always)]
pub(super) fn pack(frame: &Frame, body_len: usize, room: usize) -> Packed {
    let mut packed = Packed { bytes: [0; MAX_LEN], len: PREFIX_LEN };
    let mut prefix = frame.kind as usize;
    let [first, second, third] = frame.head;
    prefix |= packed.append(first) << KIND_BITS;
    prefix |= packed.append(second) << (KIND_BITS + WIDTH_BITS);
    prefix |= packed.append(third) << (KIND_BITS + 2 * WIDTH_BITS);
    if packed.len + body_len > room {
        prefix |= packed.append(body_len as u64) << (KIND_BITS + 3 * WIDTH_BITS);
    }
    packed.bytes[..PREFIX_LEN].copy_from_slice(&(prefix as u16).to_le_bytes());
    packed
}

impl Packed {
    /// Returns the code of the word's width.
    #[inline]
    fn append(&mut self, word: u64) -> usize {
        let code = (size_of::<u64>() - word.leading_zeros() as usize / 8).min(WIDTHS.len() - 1);
        self.bytes[self.len..][..size_of::<u64>()].copy_from_slice(&word.to_le_bytes());
        self.len += WIDTHS[code];
        code
    }
}

/// The header at the start of a send of `sent` bytes. `None` if that is too short for it.
#[inline]
pub(super) fn unpack(bytes: &[u8; MAX_LEN], sent: usize) -> Option<Unpacked> {
    let prefix = usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    let mut words = [0; 4];
    let mut len = PREFIX_LEN;
    for (index, word) in words.iter_mut().enumerate() {
        let width = WIDTHS[(prefix >> (KIND_BITS + index * WIDTH_BITS)) % WIDTHS.len()];
        let mask = u64::MAX.unbounded_shr(u64::BITS - 8 * width as u32);
        *word = u64::from_le_bytes(*bytes[len..].first_chunk()?) & mask;
        len += width;
    }
    let [head @ .., stated_len] = words;
    let present = sent.checked_sub(len)?;
    let body_len = if stated_len == 0 { present } else { stated_len as usize };
    Some(Unpacked { control: Frame::control_of((prefix % (1 << KIND_BITS)) as u8, body_len), head, len })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_survives_the_trip_whatever_follows_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let kind = [FrameKind::Message, FrameKind::Write, FrameKind::Pulled][random.usize(..3)];
            let frame = Frame { kind, head: [(); 3].map(|()| random.u64(..).unbounded_shr(random.u32(..=64))) };
            let (body_len, room) = ((random.u64(..) >> random.u32(16..64)) as usize, 100);
            let Packed { mut bytes, len } = pack(&frame, body_len, room);
            random.fill(&mut bytes[len..]);
            let unpacked = unpack(&bytes, room.min(len + body_len)).unwrap();
            assert_eq!((unpacked.control, unpacked.head, unpacked.len), (frame.control(body_len), frame.head, len));
            assert!(unpack(&bytes, len - 1).is_none());
        }
    }

    #[test]
    fn eight_bytes_fit_a_completion_with_any_tag_and_tag_space() {
        let frame = Frame { kind: FrameKind::Message, head: [u32::MAX.into(), u64::MAX, u64::MAX] };
        assert!(pack(&frame, 8, 100).len + 8 <= 32);
    }
}
