//! Connection managers. They do no I/O and read no clock: they take events and the time, and return actions.

pub(crate) mod scm;
