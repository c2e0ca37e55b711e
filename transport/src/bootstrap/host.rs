//! Meeting at `host:port`, where rank 0 listens at a well-known address for as long as that takes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use dapl_core::{LinkKind, Secret};
use rustix::process::{Resource, getrlimit};

use super::Result;
use super::meeting::{Meeting, REGISTRATION_LEN, Registry};
use crate::settings::Settings;
use crate::types::Address;
use crate::types::Error;
use crate::types::{Completion, Peer, Selector, Status};

const REGISTRATION: u64 = 0;
const TABLE: u64 = 2;
/// Why rank 0 gave up, in words. It takes the table's place, and one receive matches both.
const REFUSAL: u64 = 3;
const REFUSAL_LEN: usize = 1024;
/// The last rank may come just before the deadline, and the table must still go out.
const LEAST_SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// The tagged messages that the meeting needs. [`Endpoint`](crate::Endpoint) implements it.
pub trait Messenger: Sized {
    /// Opens an endpoint, at a well-known address if `at` is given.
    fn open(settings: &Settings, at: Option<&Address>) -> Result<Self, Error>;

    /// Names the endpoint at `address`.
    fn insert(&self, address: &Address) -> Result<Peer, Error>;

    /// Keeps the connection to `peer` open even when descriptors run short.
    fn keep(&self, peer: Peer);

    /// Sends `bytes` to all of `peers` at once, and gives the outcome for each.
    fn send(
        &self,
        peers: &[Peer],
        tag: u64,
        bytes: &[u8],
        completion: Completion,
        timeout: Duration,
    ) -> Vec<Result<(), Error>>;

    /// Gives [`Error::TimedOut`] if the whole message has not come within `timeout`.
    fn receive(&self, selector: Selector, max_len: usize, timeout: Duration) -> Result<(Status, Vec<u8>), Error>;
}

pub(super) fn meet<M: Messenger>(
    host: &str,
    port: u16,
    settings: &Settings,
    meeting: &Meeting,
) -> Result<Vec<Address>> {
    let key = settings.key.map(Secret::to_bytes).unwrap_or_default();
    let address = |ip| Address::well_known(SocketAddr::new(ip, port)).with_key(&key);
    // The place says which network to use, whatever the job's own links and ports are to be.
    let mut tcp_only = Settings::default().with_links(&[LinkKind::Tcp]);
    tcp_only.host_timeout = settings.host_timeout;

    if meeting.position.rank == 0 {
        if let Some(limit) = getrlimit(Resource::Nofile).maximum.filter(|limit| *limit <= meeting.position.size as u64)
        {
            return Err(format!(
                "it needs a descriptor for each rank, and `ulimit -Hn` is {limit}: raise that, or use a folder"
            ));
        }
        // A host often knows its own name as a loopback address, and a service's address is on no interface.
        let named = if host == "localhost" { Some(Ipv4Addr::LOCALHOST.into()) } else { host.parse().ok() };
        let ip = named.filter(IpAddr::is_loopback).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let endpoint = M::open(&tcp_only, Some(&address(ip))).map_err(|cause| match cause.is_address_in_use() {
            true => format!("port {port} is in use here: choose another, and start only one rank 0"),
            false => cause.to_string(),
        })?;
        return serve(&endpoint, meeting);
    }

    tcp_only.interface.clone_from(&settings.interface);
    let endpoint = M::open(&tcp_only, None).map_err(|cause| cause.to_string())?;
    let mut last_error = "nothing answered".to_owned();
    loop {
        // An orchestrator may register the name only once rank 0 runs.
        let ips = resolve(host, port).unwrap_or_else(|cause| {
            last_error = cause;
            Vec::new()
        });
        for ip in ips.into_iter().take_while(|_| !meeting.deadline.left().is_zero()) {
            match register_at(&endpoint, &address(ip), meeting) {
                Ok(outcome) => return outcome,
                Err(Error::TimedOut) => {}
                Err(cause) => last_error = cause.to_string(),
            }
        }
        if !meeting.deadline.pause() {
            let deadline = meeting.deadline;
            return Err(format!("rank 0 was not reached {deadline}; it needs the same HAWSER_KEY: {last_error}"));
        }
    }
}

fn resolve(host: &str, port: u16) -> Result<Vec<IpAddr>> {
    let found = (host, port).to_socket_addrs().map_err(|cause| format!("cannot find {host}: {cause}"))?;
    let mut ips: Vec<_> = found.map(|address| address.ip()).collect();
    ips.sort_by_key(IpAddr::is_ipv6);
    Ok(ips)
}

/// The outer error is one after which another try may succeed.
fn register_at(endpoint: &impl Messenger, at: &Address, meeting: &Meeting) -> Result<Result<Vec<Address>>, Error> {
    let root = endpoint.insert(at)?;
    let deadline = meeting.deadline;
    let registration = meeting.registration().map_err(Error::Join)?;
    for outcome in endpoint.send(&[root], REGISTRATION, &registration, Completion::Delivered, deadline.left()) {
        outcome?;
    }

    let selector = Selector::tagged(TABLE).ignoring(TABLE ^ REFUSAL).from(root);
    let (status, answer) = match endpoint.receive(selector, meeting.table_len().max(REFUSAL_LEN), deadline.left()) {
        Err(Error::TimedOut) => {
            return Ok(Err(format!(
                "rank 0 did not complete the job {deadline}; its error says which ranks are absent"
            )));
        }
        outcome => outcome?,
    };
    Ok(match status.label.tag {
        Some(TABLE) => meeting.read_table(&answer).ok_or("rank 0's list of the ranks lacks this process".into()),
        _ => Err(format!("rank 0 says: {}", String::from_utf8_lossy(&answer).replace(char::is_control, "?"))),
    })
}

/// Rank 0's part.
fn serve(endpoint: &impl Messenger, meeting: &Meeting) -> Result<Vec<Address>> {
    let mut clients = BTreeMap::new();
    let addresses = register_all(endpoint, meeting, &mut clients).inspect_err(|cause| {
        clients.values().for_each(|&client| refuse(endpoint, client, cause));
    })?;

    let peers: Vec<_> = clients.values().copied().collect();
    let timeout = meeting.deadline.left().max(LEAST_SEND_TIMEOUT);
    let outcomes = endpoint.send(&peers, TABLE, &meeting.table(&addresses)?, Completion::Buffered, timeout);
    for (rank, outcome) in clients.keys().zip(outcomes) {
        outcome.map_err(|cause| format!("rank {rank} came, but did not stay to learn the others: {cause}"))?;
    }
    Ok(addresses)
}

fn register_all(
    endpoint: &impl Messenger,
    meeting: &Meeting,
    clients: &mut BTreeMap<usize, Peer>,
) -> Result<Vec<Address>> {
    let mut registry = Registry::new(meeting);
    loop {
        if let Some(addresses) = registry.complete() {
            return Ok(addresses);
        }
        let received = endpoint.receive(Selector::tagged(REGISTRATION), REGISTRATION_LEN, meeting.deadline.left());
        let (client, registration) = match received {
            Ok((status, registration)) => (status.source, registration),
            Err(Error::TimedOut) => return Err(registry.timeout_error()),
            Err(Error::Truncated { .. } | Error::Peer(_)) => continue,
            Err(cause) => return Err(cause.to_string()),
        };
        let Some(rank) = registry.add(&registration).inspect_err(|cause| refuse(endpoint, client, cause))? else {
            continue;
        };
        endpoint.keep(client);
        if let Some(earlier) = clients.insert(rank, client).filter(|earlier| *earlier != client) {
            refuse(endpoint, earlier, &format!("another process has come as rank {rank}"));
        }
    }
}

fn refuse(endpoint: &impl Messenger, client: Peer, cause: &str) {
    let text = &cause.as_bytes()[..cause.len().min(REFUSAL_LEN)];
    // A client that misses this gives up at its own deadline.
    endpoint.send(&[client], REFUSAL, text, Completion::Buffered, Duration::ZERO);
}
