//! Reliable, connectionless messaging.
