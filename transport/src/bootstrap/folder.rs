//! Meeting in a shared folder.
//!
//! Rank 0 writes a fresh token. Every other rank writes its registration under a name with that token, so the files of
//! an earlier job are never mistaken for this one's. Rank 0 then writes the table, and each rank that has read it
//! removes its registration.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::Result;
use super::cipher::random;
use super::meeting::{Meeting, REGISTRATION_LEN, Registry, name_ranks};
use crate::types::Address;

const TOKEN_FILE: &str = "token";
const TOKEN_LEN: usize = 8;

pub(super) fn meet(path: &Path, meeting: &Meeting) -> Result<Vec<Address>> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("make", path))?;
    let folder = Folder { path, prefix: format!("hawser-{}-{}.", geteuid().as_raw(), meeting.cipher.name()) };
    if meeting.position.rank == 0 { register_all(&folder, meeting) } else { register(&folder, meeting) }
}

/// Rank 0's part.
fn register_all(folder: &Folder<'_>, meeting: &Meeting) -> Result<Vec<Address>> {
    // A draft may be one that a rank of this job is about to rename.
    for stale in folder.names()?.iter().filter(|name| !name.starts_with("draft")) {
        let _ = fs::remove_file(folder.path_of(stale));
    }
    let token = hex::encode(random::<TOKEN_LEN>()?);
    let token_file = folder.publish(TOKEN_FILE, token.as_bytes())?;
    let registrations = || {
        let rank_of = |name: &String| name.strip_prefix(&token)?.strip_prefix('.')?.parse().ok();
        folder.names().map(|names| names.iter().filter_map(rank_of).collect::<BTreeSet<usize>>())
    };

    let mut registry = Registry::new(meeting);
    let addresses = loop {
        // When all are there they are read again, since a rank that restarts replaces its own.
        let registrations = registrations()?;
        let is_full = registrations.len() + 1 >= meeting.position.size;
        for rank in registrations {
            if (is_full || !registry.has(rank))
                && let Some(registration) = folder.read(&format!("{token}.{rank}"), REGISTRATION_LEN)?
            {
                registry.add(&registration)?;
            }
        }
        match registry.complete() {
            Some(addresses) => break addresses,
            None if meeting.deadline.pause() => {}
            None => return Err(registry.timeout_error()),
        }
    };

    // The token goes first, since a rank that has the table may go straight on to another job in this folder.
    drop(token_file);
    let _table = folder.publish(&format!("{token}.table"), &meeting.table(&addresses)?)?;
    loop {
        let readers = registrations()?;
        if readers.is_empty() {
            return Ok(addresses);
        }
        if !meeting.deadline.pause() {
            return Err(format!(
                "{} came, but did not stay to learn the others {}",
                name_ranks(readers),
                meeting.deadline
            ));
        }
    }
}

/// The part of every other rank.
fn register(folder: &Folder<'_>, meeting: &Meeting) -> Result<Vec<Address>> {
    let mut registered: Option<(String, PublishedFile)> = None;
    loop {
        // NFS forgets that a file was absent when its folder is opened.
        File::open(folder.path).map_err(failed("open", folder.path))?;
        let token = folder.read(TOKEN_FILE, 2 * TOKEN_LEN)?.and_then(|text| hex::decode(text).ok()).map(hex::encode);
        if let Some(token) = token.filter(|token| registered.as_ref().is_none_or(|(last, _)| last != token)) {
            let registration =
                folder.publish(&format!("{token}.{}", meeting.position.rank), &meeting.registration()?)?;
            registered = Some((token, registration));
        }
        if let Some((token, _)) = &registered
            && let Some(table) = folder.read(&format!("{token}.table"), meeting.table_len())?
            && let Some(addresses) = meeting.read_table(&table)
        {
            return Ok(addresses);
        }
        if !meeting.deadline.pause() {
            let deadline = meeting.deadline;
            return Err(match registered {
                None => format!("rank 0 did not come {deadline}; it needs the same folder, user and HAWSER_KEY"),
                Some(_) => format!("rank 0 did not complete the job {deadline}; if it ran, its error says why"),
            });
        }
    }
}

/// The files of one user and one key.
struct Folder<'p> {
    path: &'p Path,
    prefix: String,
}

/// A file that is removed when this is dropped.
struct PublishedFile(PathBuf);

impl Drop for PublishedFile {
    fn drop(&mut self) {
        // A file that stays has an old token in its name, and the next job removes it.
        let _ = fs::remove_file(&self.0);
    }
}

impl Folder<'_> {
    fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(format!("{}{name}", self.prefix))
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let name = |entry: &fs::DirEntry| Some(entry.file_name().to_str()?.strip_prefix(&self.prefix)?.to_owned());
        Ok(entries.map_err(failed("list", self.path))?.iter().filter_map(name).collect())
    }

    /// The file appears whole, and only this user can read it.
    fn publish(&self, name: &str, bytes: &[u8]) -> Result<PublishedFile> {
        let draft = self.path_of(&format!("draft-{}", hex::encode(random::<8>()?)));
        let path = self.path_of(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        let mut published = PublishedFile(draft);
        file.and_then(|mut file| file.write_all(bytes))
            .and_then(|()| fs::rename(&published.0, &path))
            .map_err(failed("write", &path))?;
        published.0 = path;
        Ok(published)
    }

    /// Up to `most` bytes, or `None` if the file is absent. Another user's could bring a stranger into the job.
    fn read(&self, name: &str, most: usize) -> Result<Option<Vec<u8>>> {
        let path = self.path_of(name);
        let read = || {
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path)?;
            let owner = file.metadata()?.uid();
            if owner != geteuid().as_raw() {
                return Err(io::Error::other(format!("it belongs to user {owner}; use another folder, or host:port")));
            }
            let mut bytes = Vec::new();
            file.take(most as u64).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        match read() {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle) => {
                Ok(None)
            }
            outcome => outcome.map(Some).map_err(failed("read", &path)),
        }
    }
}

fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> String {
    move |cause| format!("cannot {action} {}: {cause}", path.display())
}
