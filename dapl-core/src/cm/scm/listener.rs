//! The listening sockets of one service point.

use std::io;

use crate::cm::ServicePoint;
use crate::os::{Net, Socket, SocketFile};
use crate::types::{Interest, LinkKind, PspId, Secret, Token};

pub(super) struct Listener {
    pub qualifier: u16,
    pub secret: Option<Secret>,
    /// A TCP socket serves all links but shm, whose sockets are Unix ones.
    pub sockets: Vec<(LinkKind, Socket)>,
    /// Whether a failure to accept has been logged.
    pub warned: bool,
    _file: Option<SocketFile>,
}

impl Listener {
    /// Listens for `links` at `qualifier`, or at a free one if that is 0. With `folder_host` it also listens in
    /// `HAWSER_SHM_DIR`, under that name.
    pub fn bind(
        net: &Net,
        links: &[LinkKind],
        folder_host: Option<u64>,
        point: ServicePoint,
        mut qualifier: u16,
    ) -> io::Result<Self> {
        let network = links.iter().copied().find(|link| *link != LinkKind::Shm);
        // An exclusive service point holds the Unix socket's name even without shm, to keep others from the qualifier.
        let local = (links.contains(&LinkKind::Shm) || (point.exclusive && net.is_real())).then_some(LinkKind::Shm);
        let mut sockets = Vec::new();
        // TCP goes first, so that the kernel picks a free port and the Unix socket can follow it.
        let ips = point.ips.iter().copied().map(Some).chain(point.ips.is_empty().then_some(None));
        let on_networks = ips.filter_map(|ip| Some((network?, ip)));
        for (link, ip) in on_networks.chain(local.map(|link| (link, None))) {
            let (socket, bound) = net.listen(link, ip, qualifier)?;
            qualifier = bound;
            sockets.push((link, socket));
        }
        let (socket, file) = folder_host.map(|host| net.listen_in_folder(host, qualifier)).transpose()?.unzip();
        sockets.extend(socket.map(|socket| (LinkKind::Shm, socket)));
        Ok(Self { qualifier, secret: point.secret, sockets, warned: false, _file: file })
    }

    /// Has its sockets reported as `psp`'s when they are ready, or with `None`, no longer reported.
    pub fn watch(&mut self, net: &mut Net, psp: Option<PspId>) -> io::Result<()> {
        let wanted = psp.map(|psp| (Token::Listener(psp), Interest::Read));
        self.sockets.iter_mut().try_for_each(|(_, socket)| net.watch(socket, wanted))
    }
}
