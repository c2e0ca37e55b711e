//! The jobs that have a process on this host, and asking one.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use hawser_diagnosis::words::{count, printable};
use hawser_diagnosis::{Rank, Snapshot, State};
use hawser_transport::raw::identity;
use hawser_transport::status::Contact;

use crate::error::Error;

/// How long a rank has to take the question, if another could be asked in its place, and if none could.
const PATIENCE: Duration = Duration::from_millis(200);
const LAST_PATIENCE: Duration = Duration::from_millis(1600);
const MOST_TRIES: usize = 3;

/// The ranks of one job. Or, since libfabric and bare endpoints have no jobs, the processes of one program.
pub struct Job {
    id: String,
    program: String,
    /// Those on this host. There is at least one.
    contacts: Vec<Contact>,
}

impl Job {
    /// Those that `name` means, or with none, all. There is at least one.
    pub fn find(name: Option<&str>) -> Result<Vec<Self>, Error> {
        let mut contacts = BTreeMap::<_, Vec<_>>::new();
        for contact in Contact::find_all().map_err(|cause| Error::System("list this host's sockets", cause))? {
            let key = contact.job.clone().ok_or_else(|| (contact.program(), contact.interface.name()));
            contacts.entry(key).or_default().push(contact);
        }
        let mut jobs: Vec<_> = contacts.into_values().map(Self::new).collect();
        // An MPI that uses libfabric beside Hawser is no job of its own.
        let ranks = jobs.iter().flat_map(|job| &job.contacts).filter(|contact| contact.job.is_some());
        let ranks: Vec<_> = ranks.map(|contact| contact.pid).collect();
        jobs.retain(|job| job.contacts.iter().any(|contact| contact.job.is_some() || !ranks.contains(&contact.pid)));
        let all: Vec<_> = jobs.iter().map(|job| format!("{} ({})", job.id, job.program)).collect();
        jobs.retain(|job| name.is_none_or(|name| job.is_called(name)));
        match name {
            _ if all.is_empty() => Err(Error::NoJob),
            Some(name) if jobs.is_empty() => Err(Error::NoSuchJob(name.into(), all.join(", "))),
            _ => Ok(jobs),
        }
    }

    fn new(mut contacts: Vec<Contact>) -> Self {
        contacts.sort_by_key(|contact| (contact.rank, contact.pid));
        let first = &contacts[0];
        Self {
            id: first.job.clone().unwrap_or_else(|| first.pid.to_string()),
            program: printable(&first.program()),
            contacts,
        }
    }

    fn is_called(&self, name: &str) -> bool {
        /// The kernel cuts a program's name to so many bytes.
        const LONGEST: usize = 15;
        let program = name.rsplit('/').next().unwrap_or(name);
        self.id.eq_ignore_ascii_case(name)
            || self.program == program[..program.floor_char_boundary(LONGEST)]
            || self.contacts.iter().any(|contact| name.parse() == Ok(contact.pid))
    }

    /// Such as `Job 498d882b: solver, 512 MPI ranks on 4 hosts.`
    pub fn title(&self, snapshot: &Snapshot) -> String {
        let (interface, size) = (snapshot.interface.name(), snapshot.ranks.len());
        if !snapshot.has_ranks {
            return format!("{}: {} on this host.", self.program, count(size, &format!("{interface} process")));
        }
        let mut hosts: Vec<_> = snapshot.ranks.iter().map(|rank| &rank.host).filter(|host| !host.is_empty()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let ranks = count(size, &format!("{interface} rank"));
        format!("Job {}: {}, {ranks} on {}.", self.id, self.program, count(hosts.len(), "host"))
    }

    /// [`Error::JobEnded`] if none of its processes on this host is left.
    pub fn ask(&self) -> Result<Snapshot, Error> {
        let alive: Vec<_> = self.contacts.iter().filter(|contact| contact.is_alive()).collect();
        let first = alive.first().ok_or(Error::JobEnded)?;
        if first.job.is_none() {
            return Ok(ask_each(&alive));
        }
        let running: Vec<_> = alive.iter().filter(|contact| !contact.is_stopped()).take(MOST_TRIES).collect();
        let patience = |index| if index + 1 == running.len() { LAST_PATIENCE } else { PATIENCE };
        let answer = running.iter().enumerate().find_map(|(index, contact)| contact.ask(patience(index)).ok());
        let mut snapshot = match answer {
            Some(snapshot) => snapshot,
            None if alive.iter().any(|contact| contact.is_alive()) => self.unasked(first),
            None => return Err(Error::JobEnded),
        };
        for contact in alive {
            if let Some(rank) = snapshot.ranks.get_mut(contact.rank as usize).filter(|rank| rank.state.is_absent()) {
                *rank = contact.seen_from_outside();
            }
        }
        Ok(snapshot)
    }

    /// The job, if no rank here can pass the question on.
    fn unasked(&self, contact: &Contact) -> Snapshot {
        let ranks = (0..contact.size).map(|rank| Rank { rank, state: State::Unasked, ..Rank::default() });
        Snapshot::of_job(self.id.clone(), contact.interface, 0.0, ranks.collect())
    }
}

/// Asks processes that know of no job, all at once, and finds which are each other's peers.
fn ask_each(contacts: &[&Contact]) -> Snapshot {
    let ask = |contact: &Contact| {
        let answer = (!contact.is_stopped()).then(|| contact.ask(LAST_PATIENCE).ok()).flatten();
        answer.and_then(|mut snapshot| snapshot.ranks.pop()).unwrap_or_else(|| contact.seen_from_outside())
    };
    let mut ranks: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = contacts.iter().map(|contact| scope.spawn(|| ask(contact))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_default()).collect()
    });
    ranks.dedup_by(|later, first| {
        let is_same = later.pid == first.pid;
        if is_same {
            merge(first, later);
        }
        is_same
    });
    let name = |rank: &Rank| format!("({})", identity::describe_process(&rank.host, rank.pid.unwrap_or(0)));
    let names: Vec<_> = ranks.iter().map(name).collect();
    for (index, rank) in (0..).zip(&mut ranks) {
        rank.rank = index;
        for message in rank.message_lists().flatten() {
            let peer = message.peer_name.as_ref().and_then(|peer| names.iter().position(|name| peer.ends_with(name)));
            if let Some(peer) = peer {
                message.peer = Some(peer as u32);
                message.peer_name = None;
            }
        }
    }
    Snapshot { interface: contacts[0].interface, ranks, ..Snapshot::default() }
}

/// A process answers once for each of its domains, each time with the same threads and that domain's messages.
fn merge(first: &mut Rank, later: &mut Rank) {
    if first.waits.len() != later.waits.len() {
        later.waits.clear();
    }
    for (wait, same) in first.waits.iter_mut().zip(&mut later.waits) {
        wait.receives.append(&mut same.receives);
        wait.sends.append(&mut same.sends);
    }
    first.receives.append(&mut later.receives);
    first.sends.append(&mut later.sends);
    first.unmatched.append(&mut later.unmatched);
    first.is_transferring |= later.is_transferring;
    first.counters.sent_messages += later.counters.sent_messages;
    first.counters.sent_bytes += later.counters.sent_bytes;
    first.counters.received_messages += later.counters.received_messages;
    first.counters.received_bytes += later.counters.received_bytes;
}

pub fn list(out: &mut impl Write, jobs: &[Job], as_json: bool) -> io::Result<()> {
    let size = |job: &Job| job.contacts[0].job.as_ref().map(|_| job.contacts[0].size);
    if as_json {
        let entry = |job: &Job| {
            let pids: Vec<_> = job.contacts.iter().map(|contact| contact.pid).collect();
            let interface = job.contacts[0].interface;
            serde_json::json!({ "job": job.id, "program": job.program, "interface": interface, "ranks": size(job), "pids": pids })
        };
        return writeln!(out, "{}", serde_json::json!({ "jobs": jobs.iter().map(entry).collect::<Vec<_>>() }));
    }
    writeln!(out, "{:<10}{:<17}{:<11}{:>7}{:>7}{:>11}", "JOB", "PROGRAM", "INTERFACE", "RANKS", "HERE", "FIRST PID")?;
    for job in jobs {
        let (first, ranks) = (&job.contacts[0], size(job).map_or("-".into(), |size| size.to_string()));
        let (interface, here) = (first.interface.name(), job.contacts.len());
        writeln!(out, "{:<10}{:<17}{interface:<11}{ranks:>7}{here:>7}{:>11}", job.id, job.program, first.pid)?;
    }
    writeln!(out, "\nChoose one, as in: hawser status {}", jobs[0].id)
}
