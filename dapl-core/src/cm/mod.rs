//! Connection managers. They do no I/O and read no clock: they take events and the time, and return actions.

#[cfg(feature = "sim")]
pub(crate) mod forger;
mod proof;
#[cfg(feature = "verbs")]
pub(crate) mod rdmacm;
pub(crate) mod scm;
pub(crate) mod ucm;
