//! Capabilities: which there are, and which an endpoint gets.

use super::error::{Result, require};
use super::sys::*;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const KINDS: u64 = MESSAGES;
const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;

pub const DIRECTIONS: u64 = MESSAGE_DIRECTIONS;
pub const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub const TRANSMIT: u64 = KINDS | FI_SEND;
pub const RECEIVE: u64 = KINDS | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
pub const ALL: u64 = TRANSMIT | RECEIVE | REACH;

/// The capabilities of an endpoint for which `wanted` was asked. Those that change behaviour are on only by request.
pub fn granted(wanted: u64) -> Result<u64> {
    require(wanted & !ALL == 0, FI_ENODATA)?;
    if wanted == 0 {
        // MPICH asks for whatever this answer holds, and sources cost a lookup for each message.
        return Ok(ALL & !FI_SOURCE);
    }
    let all_unless_named = |group| if wanted & group == 0 { group } else { 0 };
    Ok(wanted | all_unless_named(KINDS) | all_unless_named(MESSAGE_DIRECTIONS) | FI_MULTI_RECV | REACH)
}
