//! The bodies of the fuzz targets. `tests/transport/fuzzing.rs` includes them too.

mod edit;
mod input;
mod job;
pub mod ledger;
pub mod parsers;
pub mod peers;
