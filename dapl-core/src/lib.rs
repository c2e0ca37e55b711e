//! The DAT model over shared memory and TCP.

pub mod evd;
