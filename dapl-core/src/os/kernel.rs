//! The kernel's sockets, `epoll` and clock.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::event::{Timespec, epoll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, TcpKeepalive, Type};

use super::fork::CloseOnFork;
use super::{SocketFile, descriptors, folder};
use crate::settings::Settings;
use crate::types::{Error, Flow, Interest, LinkKind, Purpose, Ready, Route, Secret, Token};

/// The most descriptors that come with one greeting.
const MAX_FILES: usize = 2;
const EVENTS_PER_CALL: usize = 64;
/// The kernel lowers it to its own limit.
const BACKLOG: i32 = i32::MAX;
const TCP_RTO_MAX_MS: libc::c_int = 44;

pub(crate) struct Os {
    epoll: Arc<CloseOnFork<OwnedFd>>,
    /// By descriptor, so that a socket changes owner without a system call.
    tokens: HashMap<RawFd, Token>,
    started: Instant,
    /// Gives up a silent host on an idle stream. Its kernel answers the probes, so a stopped process stays alive.
    keepalive: TcpKeepalive,
    /// The most milliseconds between the probes of a full window, which would otherwise grow to two minutes.
    probe_gap: libc::c_int,
    folder: PathBuf,
}

pub(crate) struct Socket {
    file: CloseOnFork<socket2::Socket>,
    interest: Option<Interest>,
}

impl Os {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let epoll = CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let epoll = Arc::new(epoll.map_err(Error::system("create an epoll instance"))?);
        let interval = Duration::from_secs((settings.host_timeout.as_secs() / 6).max(1));
        // One interval is to spare, since the kernel's long timers run late.
        let idle = settings.host_timeout.saturating_sub(4 * interval).max(interval);
        let probe_gap = interval.as_millis().min(120_000) as libc::c_int;
        let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(3);
        let folder = settings.shm_dir.clone().unwrap_or_default();
        Ok(Self { epoll, tokens: HashMap::default(), started: Instant::now(), keepalive, probe_gap, folder })
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn secret(&self) -> Result<Secret, Error> {
        Secret::random()
    }

    pub fn check_room(&self, purpose: Purpose) -> io::Result<()> {
        descriptors::check_room(self.epoll.as_fd(), purpose)
    }

    pub fn dial(&self, route: Route, qualifier: u16) -> io::Result<Socket> {
        let address = match (route.link, route.folder) {
            (LinkKind::Shm, Some(host)) => SockAddr::unix(folder::path(&self.folder, host, qualifier))?,
            (LinkKind::Shm, None) => local_name(qualifier)?,
            _ => SocketAddr::new(route.ip, qualifier).into(),
        };
        let socket = Socket::new(address.domain())?;
        if !address.is_unix() {
            self.tune(&socket)?;
            // Each step of the handshake is answered at once, so its acknowledgement can ride with the answer.
            let _ = socket.file.set_tcp_quickack(false);
        }
        match socket.file.connect(&address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    pub fn listen(&self, link: LinkKind, ip: Option<IpAddr>, qualifier: u16) -> io::Result<(Socket, u16)> {
        let (socket, qualifier) = if link == LinkKind::Shm { bind_local(qualifier)? } else { bind_tcp(ip, qualifier)? };
        if link != LinkKind::Shm {
            self.tune(&socket)?;
        }
        socket.file.listen(BACKLOG)?;
        Ok((socket, qualifier))
    }

    pub fn listen_in_folder(&self, host: u64, qualifier: u16) -> io::Result<(Socket, SocketFile)> {
        let socket = Socket::new(Domain::UNIX)?;
        let file = SocketFile::bind(&socket.file, folder::path(&self.folder, host, qualifier))?;
        socket.file.listen(BACKLOG)?;
        Ok((socket, file))
    }

    /// Sets a TCP socket's options. Accepted sockets inherit a listener's.
    fn tune(&self, socket: &Socket) -> io::Result<()> {
        let (file, gap) = (socket.file.as_raw_fd(), &raw const self.probe_gap);
        // SAFETY: the kernel reads one integer. Before Linux 6.15 it refuses the option, which is no reason to fail.
        unsafe { libc::setsockopt(file, libc::SOL_TCP, TCP_RTO_MAX_MS, gap.cast(), size_of::<libc::c_int>() as _) };
        avoid_pacing(&socket.file);
        socket.file.set_tcp_nodelay(true)?;
        socket.file.set_tcp_keepalive(&self.keepalive)
    }

    pub fn watch(&mut self, socket: &mut Socket, wanted: Option<(Token, Interest)>) -> io::Result<()> {
        let descriptor = socket.file.as_raw_fd();
        let (token, interest) = wanted.unzip();
        let data = epoll::EventData::new_u64(descriptor as u64);
        let flags = |interest| match interest {
            Interest::Read => epoll::EventFlags::IN,
            Interest::ReadWrite => epoll::EventFlags::IN | epoll::EventFlags::OUT,
        };
        match (socket.interest, interest) {
            (None, Some(new)) => epoll::add(&self.epoll, &socket.file, data, flags(new))?,
            (Some(old), Some(new)) if old != new => epoll::modify(&self.epoll, &socket.file, data, flags(new))?,
            (Some(_), None) => epoll::delete(&self.epoll, &socket.file)?,
            _ => {}
        }
        socket.interest = interest;
        self.tokens.extend(token.map(|token| (descriptor, token)));
        Ok(())
    }

    pub fn watch_file(&mut self, file: BorrowedFd<'_>, token: Token, events: epoll::EventFlags) -> io::Result<()> {
        let descriptor = file.as_raw_fd();
        self.tokens.insert(descriptor, token);
        Ok(epoll::add(&self.epoll, file, epoll::EventData::new_u64(descriptor as u64), events)?)
    }

    pub fn ready(&mut self, ready: &mut Vec<Ready>) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_CALL];
        // With a valid instance the only error is an interruption, and the next pass asks again.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else { return };
        ready.extend(events.iter().filter_map(|&epoll::Event { flags, data, .. }| {
            let token = *self.tokens.get(&(data.u64() as RawFd))?;
            Some(Ready {
                token,
                readable: flags != epoll::EventFlags::OUT,
                writable: flags.contains(epoll::EventFlags::OUT),
            })
        }));
    }

    pub fn expect_pass_at(&self, _: Duration) {}

    pub fn descriptor(&self) -> Option<Arc<CloseOnFork<OwnedFd>>> {
        Some(Arc::clone(&self.epoll))
    }
}

/// Replaces BBR, which is made for the Internet. It paces a burst by what it measured between earlier ones, and a job's
/// traffic is all bursts. Any other default may be the site's choice for this network, as DCTCP is.
fn avoid_pacing(socket: &socket2::Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // A system may keep CUBIC from its users, but always allows Reno. If both fail, BBR is only slower.
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

/// An abstract name, which vanishes with its socket.
fn local_name(qualifier: u16) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0hawser/{qualifier}"))
}

fn bind_local(qualifier: u16) -> io::Result<(Socket, u16)> {
    let qualifier = if qualifier == 0 { getrandom::u32()? as u16 | 0x8000 } else { qualifier };
    let socket = Socket::new(Domain::UNIX)?;
    socket.file.bind(&local_name(qualifier)?)?;
    Ok((socket, qualifier))
}

/// With no `ip`, one socket for both IP versions, unless the kernel has only IPv4.
fn bind_tcp(ip: Option<IpAddr>, port: u16) -> io::Result<(Socket, u16)> {
    let open = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        Socket::new(Domain::for_address(address)).map(|socket| (socket, address))
    };
    let (socket, address) = match ip {
        Some(ip) => open(ip)?,
        None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))?,
    };
    if address.is_ipv6() {
        socket.file.set_only_v6(false)?;
    }
    socket.file.set_reuse_address(true)?;
    socket.file.bind(&address.into())?;
    let bound = socket.file.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, bound.port()))
}

/// Reads, and appends the descriptors that came with the bytes to `files`.
pub(super) fn receive_with(
    socket: BorrowedFd<'_>,
    into: &mut [u8],
    files: &mut Vec<CloseOnFork<OwnedFd>>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    CloseOnFork::open_many(files, |keep| {
        let got = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                passed.for_each(&mut *keep);
            }
        }
        Ok(got.bytes)
    })
}

impl Socket {
    fn new(domain: Domain) -> io::Result<Self> {
        let file = CloseOnFork::open(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))?;
        Ok(Self { file, interest: None })
    }

    pub fn accept(&self) -> io::Result<Self> {
        let accept = || self.file.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).map(|(socket, _)| socket);
        Ok(Self { file: CloseOnFork::open(accept)?, interest: None })
    }

    #[inline]
    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.file, into, RecvFlags::empty())?.0)
    }

    pub fn read_vectored(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        Ok(rustix::net::recvmsg(&self.file, into, &mut RecvAncillaryBuffer::default(), RecvFlags::empty())?.bytes)
    }

    pub fn read_with(&self, into: &mut [u8], files: &mut Vec<CloseOnFork<OwnedFd>>) -> io::Result<usize> {
        receive_with(self.file.as_fd(), into, files)
    }

    #[inline]
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.file, bytes, SendFlags::NOSIGNAL)?)
    }

    pub fn write_with(&self, bytes: &[IoSlice<'_>], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(rustix::net::sendmsg(self.file.as_fd(), bytes, &mut control, SendFlags::NOSIGNAL)?)
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.file.peer_addr().ok()?.as_socket()
    }

    pub fn peer_pid(&self) -> Option<i32> {
        Some(peer_credentials(self.file.as_fd()).pid).filter(|pid| *pid > 0)
    }

    pub fn peer_is_own_user(&self) -> bool {
        super::is_own_user(peer_credentials(self.file.as_fd()).uid)
    }

    pub fn ports(&self) -> Option<(u16, u16)> {
        let port = |address: io::Result<SockAddr>| Some(address.ok()?.as_socket()?.port());
        port(self.file.local_addr()).zip(port(self.file.peer_addr()))
    }

    fn tcp_info(&self) -> libc::tcp_info {
        let (mut info, mut len) = (MaybeUninit::<libc::tcp_info>::zeroed(), size_of::<libc::tcp_info>() as _);
        // SAFETY: the kernel writes at most `len` bytes, and zeroes are a valid value, which reports no silence.
        unsafe {
            libc::getsockopt(self.file.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len);
            info.assume_init()
        }
    }

    pub fn flow(&self) -> Flow {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the kernel writes one integer. If it fails, the stream counts as idle.
        unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        if unacknowledged == 0 {
            return Flow::Idle;
        }
        let info = self.tcp_info();
        // Bytes that cannot even leave, for want of a route, are counted as probes.
        if info.tcpi_probes >= 2 || info.tcpi_retransmits >= 2 { Flow::Silent } else { Flow::Moving }
    }

    pub fn silence(&self) -> Option<Duration> {
        let info = self.tcp_info();
        // The kernel of a stopped process answers each probe of its full window, however far apart those are.
        let quiet = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        let owes = info.tcpi_probes >= 2 || (info.tcpi_retransmits >= 2 && info.tcpi_last_data_sent < quiet);
        owes.then(|| Duration::from_millis(quiet.into()))
    }

    pub fn finish(&self) {
        // It fails only if the peer is gone already.
        let _ = self.file.shutdown(Shutdown::Write);
    }
}

impl From<Socket> for super::Socket {
    fn from(socket: Socket) -> Self {
        Self::Os(socket)
    }
}

/// The process at the other end of a Unix socket. Its pid is 0 if this process's namespace has none for it.
pub(super) fn peer_credentials(socket: BorrowedFd<'_>) -> libc::ucred {
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: libc::gid_t::MAX };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes. If it fails, the ids stay those of nobody.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer
}

#[test]
fn a_stream_is_not_paced_on_either_side() {
    let os = Os::new(&Settings::default()).unwrap();
    let ip = Ipv4Addr::LOCALHOST.into();
    let (listener, port) = os.listen(LinkKind::Tcp, Some(ip), 0).unwrap();
    let dialled = os.dial(Route { link: LinkKind::Tcp, ip, folder: None }, port).unwrap();
    listener.file.set_nonblocking(false).unwrap();
    for socket in [listener.accept().unwrap(), dialled] {
        assert!(!socket.file.tcp_congestion().unwrap().starts_with(b"bbr"));
    }
}
