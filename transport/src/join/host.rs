//! Meeting at `host:port`, where rank 0 listens at a well-known address for as long as that takes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::roll::{CARD_LEN, Roll};
use super::{Meeting, Result};
use crate::{Address, Completion, Endpoint, Error, LinkKind, Peer, Selector, Settings};

const CARD: u64 = 0;
const TABLE: u64 = 2;
/// Why rank 0 gave up, in words. It takes the table's place, and one receive matches both.
const REFUSAL: u64 = 3;
const REFUSAL_LEN: usize = 1024;

pub(super) fn meet(host: &str, port: u16, settings: &Settings, meeting: &Meeting) -> Result<Vec<Address>> {
    let key = settings.key.map(crate::Secret::to_bytes).unwrap_or_default();
    let address = |ip| Address::well_known(SocketAddr::new(ip, port)).with_key(&key);
    // The place says which network to use, whatever the job's own links and ports are to be.
    let mut plain = Settings::default().with_links(&[LinkKind::Tcp]);
    plain.host_timeout = settings.host_timeout;

    if meeting.seat.rank == 0 {
        if let Some(limit) = getrlimit(Resource::Nofile).maximum.filter(|limit| *limit <= meeting.seat.size as u64) {
            return Err(format!(
                "it needs a descriptor for each rank, and `ulimit -Hn` is {limit}: raise that, or use a folder"
            ));
        }
        // A host often knows its own name as a loopback address, and a service's address is on no interface.
        let named = if host == "localhost" { Some(Ipv4Addr::LOCALHOST.into()) } else { host.parse().ok() };
        let ip = named.filter(IpAddr::is_loopback).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let endpoint = Endpoint::open_at(&plain, &address(ip)).map_err(|cause| match cause.is_address_in_use() {
            true => format!("port {port} is in use here: choose another, and start only one rank 0"),
            false => cause.to_string(),
        })?;
        return receive_all(&endpoint, meeting);
    }

    plain.interface.clone_from(&settings.interface);
    let endpoint = Endpoint::with_settings(&plain).map_err(|cause| cause.to_string())?;
    let mut obstacle = "nothing answered".to_owned();
    loop {
        // An orchestrator may register the name only once rank 0 runs.
        let ips = resolve(host, port).map_err(|cause| obstacle = cause).unwrap_or_default();
        for ip in ips.into_iter().take_while(|_| !meeting.deadline.left().is_zero()) {
            match visit(&endpoint, &address(ip), meeting) {
                Ok(outcome) => return outcome,
                Err(Error::TimedOut) => {}
                Err(cause) => obstacle = cause.to_string(),
            }
        }
        if !meeting.deadline.pause() {
            let deadline = meeting.deadline;
            return Err(format!("rank 0 was not reached {deadline}; it needs the same HAWSER_KEY: {obstacle}"));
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
fn visit(endpoint: &Endpoint, at: &Address, meeting: &Meeting) -> Result<Result<Vec<Address>>, Error> {
    let (leader, deadline) = (endpoint.insert(at)?, meeting.deadline);
    let mut sending = endpoint.start_send(leader, CARD, meeting.card().map_err(Error::Join)?, Completion::Delivered);
    if !sending.test_for(deadline.left()) {
        return Err(Error::TimedOut);
    }
    sending.wait().0?;

    let selector = Selector::tagged(TABLE).ignoring(TABLE ^ REFUSAL).from(leader);
    let mut receiving = endpoint.start_recv(selector, vec![0; meeting.table_len().max(REFUSAL_LEN)]);
    if !receiving.test_for(deadline.left()) {
        return Ok(Err(format!("rank 0 did not complete the job {deadline}; its error says which ranks are absent")));
    }
    let (status, answer) = receiving.wait();
    let (tag, answer) = status.map(|status| (status.label.tag, &answer[..status.len]))?;
    Ok(match tag {
        Some(TABLE) => meeting.read_table(answer).ok_or("rank 0's list of the ranks lacks this process".into()),
        _ => Err(format!("rank 0 says: {}", String::from_utf8_lossy(answer).replace(char::is_control, "?"))),
    })
}

fn receive_all(endpoint: &Endpoint, meeting: &Meeting) -> Result<Vec<Address>> {
    let mut visitors = BTreeMap::new();
    let addresses = take_roll(endpoint, meeting, &mut visitors).inspect_err(|cause| {
        visitors.values().for_each(|&visitor| refuse(endpoint, visitor, cause));
    })?;

    let table: Arc<[u8]> = meeting.table(&addresses)?.into();
    let send = |(&rank, &peer)| (rank, endpoint.start_send(peer, TABLE, Arc::clone(&table), Completion::Buffered));
    for (rank, mut sending) in visitors.iter().map(send).collect::<Vec<_>>() {
        let in_time = sending.test_for(meeting.deadline.left().max(Duration::from_secs(1)));
        let outcome = if in_time { sending.wait().0 } else { Err(Error::TimedOut) };
        outcome.map_err(|cause| format!("rank {rank} came, but did not stay to learn the others: {cause}"))?;
    }
    Ok(addresses)
}

fn take_roll(endpoint: &Endpoint, meeting: &Meeting, visitors: &mut BTreeMap<usize, Peer>) -> Result<Vec<Address>> {
    let (mut roll, mut card) = (Roll::new(meeting), [0; CARD_LEN]);
    loop {
        if let Some(addresses) = roll.complete() {
            return Ok(addresses);
        }
        let visitor = match endpoint.recv_timeout(CARD, &mut card, meeting.deadline.left()) {
            Ok(status) => status.source,
            Err(Error::TimedOut) => return Err(roll.absentees()),
            Err(Error::Truncated { .. } | Error::Peer(_)) => continue,
            Err(cause) => return Err(cause.to_string()),
        };
        let Some(rank) = roll.enter(&card).inspect_err(|cause| refuse(endpoint, visitor, cause))? else { continue };
        // This keeps its connection when descriptors run short. If it has failed, sending the table will tell.
        let _ = endpoint.watch(visitor);
        if let Some(earlier) = visitors.insert(rank, visitor).filter(|earlier| *earlier != visitor) {
            refuse(endpoint, earlier, &format!("another process has come as rank {rank}"));
        }
    }
}

fn refuse(endpoint: &Endpoint, visitor: Peer, cause: &str) {
    // A visitor that misses this gives up at its own deadline.
    let _ = endpoint.inject(visitor, REFUSAL, &cause.as_bytes()[..cause.len().min(REFUSAL_LEN)]);
}
