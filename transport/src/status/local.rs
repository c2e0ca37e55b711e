//! The socket at which a domain can be asked from its own host, by its own user.
//!
//! Its name says which job and rank it is, so that even a stopped one can be told. The asker sends one byte. The domain
//! sends one back once it has put the question to the other ranks, and then a line of JSON.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use dapl_core::engine::{UserListener, spawn_without_signals};
use dapl_core::settings::identity;
use hawser_diagnosis::{Interface, Rank, Snapshot, State};

use super::{Job, LIMIT, Survey, process};

/// The number is that of the format.
const PREFIX: &str = "hawser-status-1/";
const INTERFACES: [Interface; 4] = [Interface::Mpi, Interface::Rust, Interface::C, Interface::Libfabric];

/// A thread that sleeps until its domain is asked.
pub(crate) struct Server {
    listener: Arc<UserListener>,
    thread: Option<JoinHandle<()>>,
}

/// A process of this user's on this host that can be asked.
#[derive(Clone, Debug)]
pub struct Contact {
    name: String,
    /// Its pid.
    pub pid: u32,
    /// How it uses Hawser.
    pub interface: Interface,
    /// The id of its job, if it has one.
    pub job: Option<String>,
    /// Its rank in that job.
    pub rank: u32,
    /// How many ranks that has.
    pub size: u32,
}

fn name_in_job(interface: Interface, job: &Job, rank: u32) -> String {
    format!("{PREFIX}{}/{}/{rank}/{}", interface.name(), job.id, job.members.len())
}

impl Server {
    /// `survey` puts the question, and is called on the server's thread.
    pub fn start(interface: Interface, job: Option<&Job>, survey: Box<dyn Fn() -> Survey + Send>) -> io::Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let name = match job {
            Some(job) => name_in_job(interface, job, job.rank),
            None => format!("{PREFIX}{}//{}/{}", interface.name(), std::process::id(), SERIAL.fetch_add(1, Relaxed)),
        };
        let listener = Arc::new(UserListener::bind(&name)?);
        let own = Arc::clone(&listener);
        let thread = spawn_without_signals("hawser-status", move || {
            while let Some(asker) = own.accept() {
                // An asker that has left needs no answer.
                let _ = answer(asker, &survey);
            }
        });
        Ok(Self { listener, thread: Some(thread.map_err(io::Error::other)?) })
    }
}

fn answer(mut asker: UnixStream, survey: &dyn Fn() -> Survey) -> io::Result<()> {
    asker.set_read_timeout(Some(LIMIT))?;
    asker.set_write_timeout(Some(LIMIT))?;
    asker.read_exact(&mut [0])?;
    let survey = survey();
    asker.write_all(b"!")?;
    asker.write_all(&survey.wait().ok_or(io::ErrorKind::NotConnected)?.to_json())?;
    asker.write_all(b"\n")
}

impl Drop for Server {
    fn drop(&mut self) {
        if let (true, Some(thread)) = (self.listener.close(), self.thread.take()) {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

impl Contact {
    /// All of them.
    pub fn find_all() -> io::Result<Vec<Self>> {
        let mut contacts: Vec<_> = UserListener::list(PREFIX)?.into_iter().filter_map(Self::at).collect();
        contacts.sort_by_key(|contact| contact.rank);
        Ok(contacts)
    }

    /// Another rank of this process's job, if it is alive on this host.
    pub(super) fn neighbor(interface: Interface, job: &Job, rank: u32) -> Option<Self> {
        Self::at(name_in_job(interface, job, rank))
    }

    fn at(name: String) -> Option<Self> {
        let [interface, job, rank, size] = name.strip_prefix(PREFIX)?.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let interface = INTERFACES.into_iter().find(|known| known.name() == interface)?;
        let (job, rank, size) = match job {
            "" => (None, 0, 1),
            _ => (Some(job.into()), rank.parse().ok()?, size.parse().ok()?),
        };
        let (_, pid) = UserListener::connect(&name).ok()?;
        Some(Self { name, pid, interface, job, rank, size })
    }

    /// The name of its program.
    pub fn program(&self) -> String {
        process::program(self.pid)
    }

    /// Whether it still listens.
    pub fn is_alive(&self) -> bool {
        UserListener::connect(&self.name).is_ok()
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(&self) -> bool {
        process::is_stopped(self.pid)
    }

    /// What can be said of it without its answer.
    pub fn seen_from_outside(&self) -> Rank {
        let state = if self.is_stopped() { State::Stopped } else { State::Silent };
        Rank { rank: self.rank, host: identity::host_name(), pid: Some(self.pid), state, ..Rank::default() }
    }

    /// Asks it about its whole job. It has `patience` to take the question, and then 1.5 s to hear from the others.
    pub fn ask(&self, patience: Duration) -> io::Result<Snapshot> {
        let (mut stream, _) = UserListener::connect(&self.name)?;
        stream.write_all(b"?")?;
        stream.set_read_timeout(Some(patience))?;
        stream.read_exact(&mut [0])?;
        stream.set_read_timeout(Some(2 * LIMIT))?;
        let mut line = Vec::new();
        BufReader::new(stream).read_until(b'\n', &mut line)?;
        Snapshot::from_json(&line).ok_or(io::ErrorKind::InvalidData.into())
    }
}
