//! Telling, after a connection has ended, which of its remote writes had landed.
//!
//! A write leaves no record with its target's consumer. But a reliable connection delivers in order, so it has landed
//! if the target's side had come past its end. On verbs both sides count in packet sequence numbers.

/// A place in what a connection carries one way. It has 24 bits, and wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(u32);

impl Position {
    /// How many bits it has.
    pub const BITS: u32 = 24;

    /// The position with the low bits of `count`.
    pub fn new(count: u32) -> Self {
        Self(count & ((1 << Self::BITS) - 1))
    }

    /// The number that [`new`](Self::new) takes.
    pub fn get(self) -> u32 {
        self.0
    }

    /// Whether it is `other`, or less than half the range beyond that.
    pub fn has_reached(self, other: Self) -> bool {
        Self::new(self.0.wrapping_sub(other.0)).0 < 1 << (Self::BITS - 1)
    }
}

/// What the sender knows of a remote write that was unfinished when its connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteFate {
    /// It has landed.
    Landed,
    /// Its last byte never left.
    Unsent,
    /// It has landed if the peer's [`Retired::received`] has reached this.
    EndsAt(Position),
    /// So much was under way that positions would be ambiguous.
    Unknown,
}

/// What is left to know of a connection that has ended, and can deliver nothing more.
#[derive(Debug, Default)]
pub struct Retired {
    /// Whether it ended because the peer's host was silent for the whole timeout.
    pub has_timed_out: bool,
    /// This side's unfinished remote writes, with their cookies, oldest first. Any other has completed.
    pub writes: Vec<(u64, WriteFate)>,
    /// Whether the peer was granted a region, and so may have been writing.
    pub has_granted: bool,
    /// If so, how far its work had arrived, unless the device does not tell.
    pub received: Option<Position>,
}

#[test]
fn a_position_is_reached_across_the_wrap() {
    let last = Position::new(u32::MAX);
    assert!(last.has_reached(last) && Position::new(5).has_reached(last));
    assert!(!last.has_reached(Position::new(0)));
}
