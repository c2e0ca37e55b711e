//! Unix sockets in a shared folder, which unlike abstract ones reach across network namespaces.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use socket2::{SockAddr, Socket};

/// The file of a listening socket, which is removed with this.
pub(crate) struct SocketFile(PathBuf);

pub(super) fn path(folder: &Path, host: u64, qualifier: u16) -> PathBuf {
    folder.join(format!("hawser-{host:016x}-{qualifier}"))
}

impl SocketFile {
    /// The caller holds the qualifier in its namespace, so a file that is in the way is a dead process's.
    pub(super) fn bind(socket: &Socket, path: PathBuf) -> io::Result<Self> {
        let bind = || {
            let _ = fs::remove_file(&path);
            socket.bind(&SockAddr::unix(&path)?)?;
            let file = Self(path.clone());
            // Containers run as different users, and it is the secret that admits a peer.
            fs::set_permissions(&path, Permissions::from_mode(0o666)).map(|()| file)
        };
        bind().map_err(|error| io::Error::other(format!("HAWSER_SHM_DIR: {}: {error}", path.display())))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // It fails only if the folder has been cleared already.
        let _ = fs::remove_file(&self.0);
    }
}
