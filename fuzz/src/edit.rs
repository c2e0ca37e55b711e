//! Changes to a packet. Starting from a real one reaches states that bytes made from nothing never would.

use super::input::Input;

pub enum Edit {
    SetByte {
        at: usize,
        value: u8,
    },
    SetWord {
        at: usize,
        value: u64,
    },
    /// Puts these bytes in front.
    Prepend(Vec<u8>),
    Repeat,
    Truncate(usize),
}

impl Edit {
    /// `landmark` is an address that the receiver will accept.
    pub fn choose(input: &mut Input<'_>, landmark: u64) -> Self {
        match input.below(8) {
            0..=2 => Self::SetByte { at: input.byte().into(), value: input.byte() },
            3 | 4 => Self::SetWord { at: input.byte().into(), value: number(input, landmark) },
            5 => Self::Prepend(frame(input, landmark)),
            6 => Self::Repeat,
            _ => Self::Truncate(input.byte().into()),
        }
    }

    pub fn apply(&self, packet: &mut Vec<u8>) {
        let len = packet.len();
        match self {
            Self::SetByte { .. } | Self::SetWord { .. } if len == 0 => {}
            Self::SetByte { at, value } => packet[at % len] = *value,
            Self::SetWord { at, value } => {
                packet[at % len..].iter_mut().zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
            }
            Self::Prepend(bytes) => drop(packet.splice(..0, bytes.iter().copied())),
            Self::Repeat => packet.extend_from_within(..),
            Self::Truncate(len) => packet.truncate(*len),
        }
    }
}

fn number(input: &mut Input<'_>, landmark: u64) -> u64 {
    let small = u64::from(input.byte());
    match input.below(6) {
        0 | 1 => small,
        2 => u64::MAX - small,
        3 => (1u64 << input.below(64)).wrapping_sub(small),
        4 => landmark + small,
        _ => input.word(),
    }
}

/// A frame of any kind, with any head, and a body as long as it claims.
fn frame(input: &mut Input<'_>, landmark: u64) -> Vec<u8> {
    let (kind, len) = (input.below(16) as u64, input.pick(&[0, 0, 8, 16, 24, 32, 33, 100]));
    let mut bytes = (kind << 8 | (len as u64) << 16).to_le_bytes().to_vec();
    (0..6).for_each(|_| bytes.extend(number(input, landmark).to_le_bytes()));
    bytes.resize(32 + len, 0);
    bytes
}
