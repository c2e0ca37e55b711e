//! Reliable, connectionless messaging.

#[allow(dead_code, unused_imports)]
mod matching;
