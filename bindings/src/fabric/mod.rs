//! The libfabric provider `hawser`.
//!
//! A `fid_domain` is one transport domain. The state of every object opened on it lives in that domain's sink
//! ([`objects`]), so the domain's lock covers it all and every threading level takes the same path. What the
//! application holds is a [`handle`]: libfabric's descriptor, the domain and a key.
//!
//! # Safety
//!
//! Every `extern "C"` function here requires what libfabric's manual requires of the call that it implements. Safety
//! comments name that "the caller's contract".

mod answer;
mod atomic;
mod av;
mod av_set;
mod buffer;
mod caps;
mod collective;
mod counter;
mod cq;
mod domain;
mod element;
mod endpoint;
mod eq;
mod error;
mod group;
mod handle;
mod info;
mod mr;
mod msg;
mod name;
mod nic;
mod objects;
mod output;
mod poll;
mod provider;
mod receive;
mod rma;
mod send;
mod sys;
mod table;
mod tagged;
mod transmit;
mod wait;
