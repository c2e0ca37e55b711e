//! Meeting in a shared folder.
//!
//! Rank 0 writes a *call* that holds a fresh token. The others answer with cards named after that token, so what an
//! earlier job left is never taken for an answer. Rank 0 then writes the table, and each takes its card back.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::roll::{CARD_LEN, Roll, name_ranks};
use super::seal::random;
use super::{Meeting, Result};
use crate::Address;

const CALL: &str = "call";
const TOKEN_LEN: usize = 8;

pub(super) fn meet(path: &Path, meeting: &Meeting) -> Result<Vec<Address>> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("make", path))?;
    let folder = Folder { path, prefix: format!("hawser-{}-{}.", geteuid().as_raw(), meeting.seal.name()) };
    if meeting.seat.rank == 0 { call(&folder, meeting) } else { answer(&folder, meeting) }
}

fn call(folder: &Folder<'_>, meeting: &Meeting) -> Result<Vec<Address>> {
    // A draft may be one that a rank of this job is about to rename.
    for stale in folder.names()?.iter().filter(|name| !name.starts_with("draft")) {
        let _ = fs::remove_file(folder.path_of(stale));
    }
    let token = hex::encode(random::<TOKEN_LEN>()?);
    let call = folder.post(CALL, token.as_bytes())?;
    let cards = || {
        let rank_of = |name: &String| name.strip_prefix(&token)?.strip_prefix('.')?.parse().ok();
        folder.names().map(|names| names.iter().filter_map(rank_of).collect::<BTreeSet<usize>>())
    };

    let mut roll = Roll::new(meeting);
    let addresses = loop {
        // When all are there they are read again, since a rank that restarts replaces its own.
        let cards = cards()?;
        let is_full = cards.len() + 1 >= meeting.seat.size;
        for rank in cards {
            if (is_full || !roll.has(rank))
                && let Some(card) = folder.read(&format!("{token}.{rank}"), CARD_LEN)?
            {
                roll.enter(&card)?;
            }
        }
        match roll.complete() {
            Some(addresses) => break addresses,
            None if meeting.deadline.pause() => {}
            None => return Err(roll.absentees()),
        }
    };

    // First, since a rank that has the table may go straight on to another job here.
    drop(call);
    let _table = folder.post(&format!("{token}.table"), &meeting.table(&addresses)?)?;
    loop {
        let readers = cards()?;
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

fn answer(folder: &Folder<'_>, meeting: &Meeting) -> Result<Vec<Address>> {
    let mut answered: Option<(String, Posted)> = None;
    loop {
        // NFS forgets that a file was absent when its folder is opened.
        File::open(folder.path).map_err(failed("open", folder.path))?;
        let token = folder.read(CALL, 2 * TOKEN_LEN)?.and_then(|text| hex::decode(text).ok()).map(hex::encode);
        if let Some(token) = token.filter(|token| answered.as_ref().is_none_or(|(last, _)| last != token)) {
            let card = folder.post(&format!("{token}.{}", meeting.seat.rank), &meeting.card()?)?;
            answered = Some((token, card));
        }
        if let Some((token, _)) = &answered
            && let Some(table) = folder.read(&format!("{token}.table"), meeting.table_len())?
            && let Some(addresses) = meeting.read_table(&table)
        {
            return Ok(addresses);
        }
        if !meeting.deadline.pause() {
            let deadline = meeting.deadline;
            return Err(match answered {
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

/// A file that goes when this does.
struct Posted(PathBuf);

impl Drop for Posted {
    fn drop(&mut self) {
        // What stays misleads nobody, and the next job sweeps it up.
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
    fn post(&self, name: &str, bytes: &[u8]) -> Result<Posted> {
        let (draft, path) = (self.path_of(&format!("draft-{}", hex::encode(random::<8>()?))), self.path_of(name));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        let mut posted = Posted(draft);
        file.and_then(|mut file| file.write_all(bytes))
            .and_then(|()| fs::rename(&posted.0, &path))
            .map_err(failed("write", &path))?;
        posted.0 = path;
        Ok(posted)
    }

    /// Up to `most` bytes, or `None` if the file is absent. Another user's could bring a stranger into the job.
    fn read(&self, name: &str, most: usize) -> Result<Option<Vec<u8>>> {
        let path = self.path_of(name);
        let read = || {
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path)?;
            let (owner, mut bytes) = (file.metadata()?.uid(), Vec::new());
            if owner != geteuid().as_raw() {
                return Err(io::Error::other(format!("it belongs to user {owner}; use another folder, or host:port")));
            }
            file.take(most as u64).read_to_end(&mut bytes).map(|_| bytes)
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
