//! What blocking on a queue and on a counter have in common.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use super::error::{Result, require};
use super::sys::*;

/// Accepts the wait objects that leave the way of waiting to the provider.
pub fn check_object(object: fi_wait_obj) -> Result {
    require(matches!(object, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD), FI_ENOSYS)
}

/// The end of a timeout in milliseconds; a negative one has none.
pub fn deadline(timeout: c_int) -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(timeout.try_into().ok()?))
}
