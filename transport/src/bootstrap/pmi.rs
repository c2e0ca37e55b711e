//! The PMI-1 wire protocol, on the socket that `PMI_FD` names. Servers of PMI-2, such as Slurm's, speak it too.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use super::board::Board;
use super::store::KeyValueStore;
use super::{Position, Result};

const LONGEST_LINE: u64 = 4096;

pub(super) struct Pmi {
    /// Unlike a `File`, it raises no SIGPIPE.
    socket: BufReader<UnixStream>,
    position: Position,
}

impl Pmi {
    pub fn open(descriptor: RawFd, position: Position) -> Result<Self> {
        let closed = || format!("PMI_FD={descriptor} is not the launcher's socket: a wrapper must leave it open");
        // SAFETY: the call touches no memory, and fails on a number that is not open.
        let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
        if copy < 0 {
            return Err(format!("{}: {}", closed(), io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(copy) };
        if !file.metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
            return Err(closed());
        }
        Ok(Self { socket: BufReader::new(OwnedFd::from(file).into()), position })
    }

    /// Greets the launcher, which may block.
    pub fn init(mut self) -> Result<impl KeyValueStore> {
        self.ask("init", " pmi_version=1 pmi_subversion=1", "response_to_init")?;
        self.into_store()
    }

    /// For a connection on which the process's MPI has greeted the launcher.
    pub fn into_board(self) -> Result<impl Board> {
        self.into_store()
    }

    fn into_store(mut self) -> Result<Store> {
        let reply = self.ask("get_my_kvsname", "", "my_kvsname")?;
        let name = field(&reply, "kvsname").ok_or("the launcher's PMI names no store")?.to_owned();
        Ok(Store { pmi: self, name })
    }

    fn ask(&mut self, command: &str, arguments: &str, expected: &str) -> Result<String> {
        let mut reply = String::new();
        let sent = self.socket.get_mut().write_all(format!("cmd={command}{arguments}\n").as_bytes());
        let outcome = sent.and_then(|()| self.socket.by_ref().take(LONGEST_LINE).read_line(&mut reply));
        let problem = match outcome {
            Err(cause) => cause.to_string(),
            Ok(0) => "it hung up; only one program in each rank can use it".into(),
            Ok(_) if field(&reply, "cmd") != Some(expected) => "it answered out of turn".into(),
            Ok(_) => match field(&reply, "rc") {
                None | Some("0") => return Ok(reply),
                Some(code) => format!("error {code} {}", field(&reply, "msg").unwrap_or_default()),
            },
        };
        Err(format!("the launcher's PMI failed at `{command}`: {problem}"))
    }
}

struct Store {
    pmi: Pmi,
    name: String,
}

impl KeyValueStore for Store {
    fn position(&self) -> Position {
        self.pmi.position
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.pmi.ask("put", &format!(" kvsname={} key={key} value={value}", self.name), "put_result").map(drop)
    }

    fn fence(&mut self) -> Result<()> {
        self.pmi.ask("barrier_in", "", "barrier_out").map(drop)
    }

    fn get(&mut self, _rank: usize, key: &str) -> Result<Vec<u8>> {
        let reply = self.pmi.ask("get", &format!(" kvsname={} key={key}", self.name), "get_result")?;
        Ok(field(&reply, "value").unwrap_or_default().into())
    }

    fn finalize(mut self) -> Result<()> {
        self.pmi.ask("finalize", "", "finalize_ack").map(drop)
    }
}

/// One name service may serve several jobs, so each name ends with a digest of the store's.
impl Board for Store {
    fn post(&mut self, key: &str, value: &str) -> bool {
        let reply =
            self.pmi.ask("publish_name", &format!(" service={} port={value}", self.service(key)), "publish_result");
        // Slurm gives no `rc`.
        reply.is_ok_and(|reply| field(&reply, "info") != Some("fail"))
    }

    fn read(&mut self, _rank: usize, key: &str) -> Option<String> {
        let reply = self.pmi.ask("lookup_name", &format!(" service={}", self.service(key)), "lookup_result").ok()?;
        field(&reply, "port").filter(|value| !value.is_empty()).map(String::from)
    }
}

impl Store {
    fn service(&self, key: &str) -> String {
        format!("{key}-{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.name))
    }
}

fn field<'r>(reply: &'r str, name: &str) -> Option<&'r str> {
    reply.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}
