//! What the datagram connection manager sends its messages through.

use super::Resources;
use crate::types::{Error, UdAddress};

/// An unreliable datagram queue pair: an RDMA device's, or a simulation's.
pub(crate) trait DatagramQp: Send {
    fn address(&self) -> UdAddress;

    /// The length of the longest datagram.
    fn max_len(&self) -> usize;

    /// A full send queue only delays the datagram.
    fn send(&mut self, resources: &mut Resources, to: &UdAddress, datagram: Vec<u8>) -> Result<(), Error>;

    /// Gives `take` each datagram that has come.
    fn receive(&mut self, take: impl FnMut(&[u8]));
}

#[cfg(feature = "sim")]
impl DatagramQp for crate::sim::CmQp {
    fn address(&self) -> UdAddress {
        self.ud_address()
    }

    fn max_len(&self) -> usize {
        usize::MAX
    }

    fn send(&mut self, _: &mut Resources, to: &UdAddress, datagram: Vec<u8>) -> Result<(), Error> {
        self.send_to(to, datagram).map_err(Error::system("send a datagram"))
    }

    fn receive(&mut self, take: impl FnMut(&[u8])) {
        self.take_arrived().iter().map(Vec::as_slice).for_each(take);
    }
}
