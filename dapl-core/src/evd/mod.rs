//! The lock-free ring under every event dispatcher.
//!
//! A ring has one [`Producer`], which lives under the engine's lock, and any number of [`Consumer`]s, which take no
//! lock. Neither side ever waits for the other.
//!
//! ```
//! let (mut producer, consumer) = dapl_core::evd::ring(1);
//! assert_eq!(producer.push("first"), Ok(()));
//! assert_eq!(producer.push("second"), Err("second"));
//! assert_eq!(consumer.pop(), Some("first"));
//! ```

#[cfg(all(test, loom))]
mod loom_tests;
mod ring;
#[cfg(all(test, not(loom)))]
mod tests;

pub use ring::{Consumer, Producer, ring};
