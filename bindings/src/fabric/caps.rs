//! Capabilities: which there are, and which an endpoint gets.

use super::error::{Result, require};
use super::sys::*;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const KINDS: u64 = MESSAGES | ONE_SIDED | FI_COLLECTIVE;
const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
const ONE_SIDED_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

pub const DIRECTIONS: u64 = MESSAGE_DIRECTIONS | ONE_SIDED_DIRECTIONS;
pub const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub const TRANSMIT: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
pub const RECEIVE: u64 =
    KINDS | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT;
pub const ALL: u64 = TRANSMIT | RECEIVE | REACH;

/// The capabilities of an endpoint for which `wanted` was asked. Those that change behaviour are on only by request.
pub fn granted(wanted: u64) -> Result<u64> {
    require(wanted & !ALL == 0, FI_ENODATA)?;
    if wanted == 0 {
        // MPICH asks for whatever this answer holds, and sources cost a lookup for each message.
        return Ok(ALL & !FI_SOURCE);
    }
    let kinds = if wanted & KINDS == 0 { MESSAGES | ONE_SIDED } else { wanted & KINDS };
    // A family of calls works in all its directions, unless some are named.
    let directions = |family, all| if kinds & family != 0 && wanted & all == 0 { all } else { 0 };
    let directions = directions(MESSAGES, MESSAGE_DIRECTIONS) | directions(ONE_SIDED, ONE_SIDED_DIRECTIONS);
    Ok(wanted | kinds | directions | if kinds & MESSAGES == 0 { 0 } else { FI_MULTI_RECV } | REACH)
}
