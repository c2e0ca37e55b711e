//! Hawser behind foreign ABIs. Each module translates one ABI into calls on the transport and decides nothing itself.

#[cfg(feature = "c")]
mod c;
#[cfg(feature = "dat")]
mod dat;
#[cfg(feature = "fabric")]
mod fabric;
#[cfg(feature = "mpi")]
mod mpi;
