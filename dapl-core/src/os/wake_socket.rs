//! One datagram socket, by which any number of this host's processes wake a process or pass it a descriptor.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use socket2::{Domain, SockFilter, Socket, Type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::fork::CloseOnFork;
use super::kernel::receive_with;

/// Where a process is woken. Give it only to members of the job.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WakeAddress {
    /// Of its abstract socket. Any process can list those.
    name: [u8; 8],
    /// What a datagram must say. The kernel drops any other, so a stranger cannot fill the socket.
    token: [u8; 8],
}

pub(crate) struct WakeSocket {
    socket: CloseOnFork<Socket>,
    address: WakeAddress,
}

impl WakeAddress {
    /// Sends a descriptor. A datagram counts against its sender's socket until it is read, so each has its own.
    pub(crate) fn pass(self, file: BorrowedFd<'_>) -> io::Result<()> {
        let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let token = [IoSlice::new(&self.token)];
        rustix::net::sendmsg_addr(new_socket()?, &self.socket_address()?, &token, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn socket_address(self) -> rustix::io::Result<SocketAddrUnix> {
        const PREFIX: &[u8] = b"hawser/";
        let mut name = [0; PREFIX.len() + 16];
        name[..PREFIX.len()].copy_from_slice(PREFIX);
        let digits = self.name.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        for (letter, digit) in name[PREFIX.len()..].iter_mut().zip(digits) {
            *letter = b'a' + digit;
        }
        SocketAddrUnix::new_abstract_name(&name)
    }

    /// A classic BPF program, which compares a datagram's first two words with the token.
    fn filter(self) -> [SockFilter; 6] {
        const LOAD_WORD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
        const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
        const KEEP_BYTES: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
        let token = u64::from_be_bytes(self.token);
        [
            SockFilter::new(LOAD_WORD, 0, 0, 0),
            SockFilter::new(JUMP_IF_EQUAL, 0, 3, (token >> 32) as u32),
            SockFilter::new(LOAD_WORD, 0, 0, 4),
            SockFilter::new(JUMP_IF_EQUAL, 0, 1, token as u32),
            SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
        ]
    }
}

impl From<[u64; 2]> for WakeAddress {
    fn from(words: [u64; 2]) -> Self {
        zerocopy::transmute!(words)
    }
}

impl From<WakeAddress> for [u64; 2] {
    fn from(address: WakeAddress) -> Self {
        zerocopy::transmute!(address)
    }
}

impl WakeSocket {
    pub fn bind() -> io::Result<Self> {
        let address = WakeAddress::from([getrandom::u64()?, getrandom::u64()?]);
        let socket = new_socket()?;
        socket.attach_filter(&address.filter())?;
        rustix::net::bind(&socket, &address.socket_address()?)?;
        Ok(Self { socket, address })
    }

    pub fn address(&self) -> WakeAddress {
        self.address
    }

    /// Makes the socket at `address` readable, unless hundreds of this one's wake-ups are still unread.
    pub fn wake(&self, address: WakeAddress) {
        let send = |to| rustix::net::sendto(&self.socket, &address.token, SendFlags::NOSIGNAL, &to);
        // A full socket is readable already, and a dead process needs no waking.
        let _ = address.socket_address().and_then(send);
    }

    /// Reads every datagram, and appends the descriptors that came with them to `files`.
    pub fn drain(&self, files: &mut Vec<CloseOnFork<OwnedFd>>) {
        while receive_with(self.as_fd(), &mut [0; 8], files).is_ok() {}
    }
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn new_socket() -> io::Result<CloseOnFork<Socket>> {
    CloseOnFork::open(|| Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None))
}

#[test]
fn only_a_holder_of_the_token_is_heard() {
    let socket = WakeSocket::bind().unwrap();
    let mut files = Vec::new();
    for wrong_byte in 0..8 {
        let mut guess = socket.address();
        guess.token[wrong_byte] ^= 1;
        guess.pass(socket.as_fd()).unwrap();
    }
    socket.address().pass(socket.as_fd()).unwrap();
    socket.drain(&mut files);
    assert_eq!(files.len(), 1);
}
