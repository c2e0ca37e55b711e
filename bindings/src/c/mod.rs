//! The API of `hawser.h`, which cbindgen makes from these files. Their public items and rustdoc are the header's, so
//! they have C's names and describe of C.
//!
//! A `hawser_endpoint` is a transport domain with one endpoint, and its sink is the queue of [`events`].
//!
//! # Safety
//!
//! Every `extern "C"` function here requires what hawser.h says: a pointer is null or valid for its length, an object
//! is open, and the buffers of an operation are lent to Hawser until it ends.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]
#![allow(dead_code, reason = "some constants and variants are only ever named by C")]

mod argument;
mod collectives;
mod datatype;
mod endpoint;
mod events;
mod groups;
mod job;
mod messages;
mod one_sided;
mod peers;
mod reductions;
mod regions;
mod result;
