//! Local sockets between the processes of one user. Their names are abstract, so a killed process leaves nothing behind.

use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use super::fork::CloseOnFork;
use super::is_own_user;
use super::kernel::peer_credentials;

/// Listens at a name, and hears only this process's user.
pub struct UserListener(CloseOnFork<Socket>);

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

/// The process at the other end, which must be this user's.
fn check_peer(socket: &Socket) -> io::Result<u32> {
    let peer = peer_credentials(socket.as_fd());
    // The uid of `nobody` stands for strangers only in a namespace that lacks some.
    let has_every_user = || fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    if is_own_user(peer.uid) || (peer.uid == rustix::process::geteuid().as_raw() && has_every_user()) {
        Ok(peer.pid.cast_unsigned())
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

impl UserListener {
    /// It fails if the name is taken.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = CloseOnFork::open(new_socket)?;
        socket.bind(&address(name)?)?;
        socket.listen(libc::SOMAXCONN)?;
        Ok(Self(socket))
    }

    /// Sleeps until this user calls. `None` once it is [closed](Self::close).
    pub fn accept(&self) -> Option<UnixStream> {
        loop {
            // A thread that sleeps in `accept` holds on to the lowest free descriptor.
            let mut files = [PollFd::new(&self.0, PollFlags::IN)];
            match poll(&mut files, None) {
                Err(rustix::io::Errno::INTR) => continue,
                Ok(_) if files[0].revents() == PollFlags::IN => {}
                _ => return None,
            }
            match self.0.accept() {
                Ok((socket, _)) if check_peer(&socket).is_ok() => return Some(OwnedFd::from(socket).into()),
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOTSOCK) => return None,
                // Descriptors are short.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    /// Ends a wait in [`accept`](Self::accept), and all later ones. False if the system forbids that.
    pub fn close(&self) -> bool {
        self.0.shutdown(Shutdown::Both).is_ok()
    }

    /// Connects to a listener of this user's, even a stopped one, and gives its pid.
    pub fn connect(name: &str) -> io::Result<(UnixStream, u32)> {
        let socket = new_socket()?;
        socket.connect(&address(name)?)?;
        let pid = check_peer(&socket)?;
        socket.set_nonblocking(false)?;
        Ok((OwnedFd::from(socket).into(), pid))
    }

    /// The names on this host that begin with `prefix`, whichever user's they are.
    pub fn list(prefix: &str) -> io::Result<Vec<String>> {
        let table = fs::read("/proc/net/unix")?;
        let table = String::from_utf8_lossy(&table);
        let names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).map(String::from).collect();
        names.sort();
        names.dedup();
        Ok(names)
    }
}
