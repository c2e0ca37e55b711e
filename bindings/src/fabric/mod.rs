//! The libfabric provider `hawser`.
//!
//! A `fid_domain` is one transport domain. The state of every object opened on it lives in that domain's sink
//! ([`objects`]), so the domain's lock covers it all and every threading level takes the same path. What the
//! application holds is a [`handle`]: libfabric's descriptor, the domain and a key.
//!
//! # Safety
//!
//! Every `extern "C"` function here requires what libfabric's manual requires of the call that it implements.

mod answer;
mod atomic;
mod av;
mod av_set;
mod buffer;
#[deny(unsafe_code)]
mod caps;
mod collective;
mod counter;
mod cq;
mod domain;
#[deny(unsafe_code)]
mod element;
mod endpoint;
mod eq;
#[deny(unsafe_code)]
mod error;
mod group;
mod handle;
mod info;
mod mr;
mod msg;
mod name;
mod nic;
#[deny(unsafe_code)]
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
#[deny(unsafe_code)]
mod transmit;
mod wait;
