//! Several hosts, with several interfaces, containers and failing networks.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use hawser_transport::LinkKind::{Shm, Tcp};
use hawser_transport::{Completion, Endpoint, FailureKind, Selector};

use crate::harness::hosts::{Host, ip};
use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, failure_of, open, payload, settings, tags};

test_in_private_network!(
    the_interface_that_leads_there_is_found_with_no_setting,
    a_subnet_selects_the_interface,
    a_long_message_spreads_over_equal_networks_and_outlives_one,
    an_idle_pair_outlives_an_outage_of_over_half_the_timeout,
    a_firewall_that_refuses_on_one_network_is_no_death,
    listeners_keep_to_the_port_range,
    containers_that_share_a_folder_use_shm,
    a_silent_host_is_given_up_in_time_and_a_stopped_rank_is_not,
);

fn check_echo(endpoint: &Endpoint, echo: &Remote, len: usize) {
    let (sent, mut buffer) = (payload(1, len), vec![0; len]);
    endpoint.send(echo.peer, tags::DATA, &sent).unwrap();
    endpoint.recv(Selector::tagged(tags::DATA).from(echo.peer), &mut buffer).unwrap();
    assert!(buffer == sent);
}

fn the_interface_that_leads_there_is_found_with_no_setting() {
    let far = Host::new("far");
    // The first of its addresses is this host's too, and the second swallows packets.
    for name in ["docker0", "twin"] {
        let commands =
            [format!("link add {name} up type veth peer name {name}-end"), format!("link set {name}-end up")];
        for command in &commands {
            ip(command);
            far.ip(command);
        }
    }
    for command in ["address add 203.0.113.1/28 dev docker0", "address add 203.0.113.17/28 dev twin"] {
        ip(command);
        far.ip(command);
    }
    far.cable("cut", "192.0.2.1/24", "192.0.2.2/24");
    ip("neighbour add 192.0.2.2 lladdr 02:00:00:00:00:01 dev cut");
    far.cable("good", "198.51.100.1/24", "198.51.100.2/24");

    let endpoint = open(Tcp);
    let echoes = [(); 2].map(|()| Remote::spawn_with(&endpoint, Tcp, Role::Echo, SHORT, |command| far.enter(command)));
    check_echo(&endpoint, &echoes[0], SHORT);
    // Waiting for the second address again would take longer than this.
    endpoint.connect_all(&[echoes[1].peer], Duration::from_millis(1400)).unwrap();
}

fn a_subnet_selects_the_interface() {
    let far = Host::new("far");
    far.cable("first", "192.0.2.1/24", "192.0.2.2/24");
    far.cable("second", "198.51.100.1/24", "198.51.100.2/24");
    let endpoint = open(Tcp);
    for (choice, address) in [("198.51.100.0/24", "@198.51.100.2:"), ("first", "@192.0.2.2:")] {
        let echo = Remote::spawn_with(&endpoint, Tcp, Role::Echo, SHORT, |command| {
            far.enter(command.env("HAWSER_INTERFACE", choice));
        });
        assert!(echo.address.to_string().contains(address), "{}", echo.address);
        check_echo(&endpoint, &echo, SHORT);
    }
}

fn a_long_message_spreads_over_equal_networks_and_outlives_one() {
    const LEN: usize = 24 << 20;
    let far = Host::new("far");
    let networks = [("first", "192.0.2"), ("second", "198.51.100"), ("unnamed", "203.0.113")];
    for (name, subnet) in networks {
        far.cable(name, &format!("{subnet}.1/24"), &format!("{subnet}.2/24"));
    }
    let received = || {
        let counters = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let first_number = |line: &str| line.split_whitespace().next()?.parse::<usize>().ok();
        networks.map(|(name, _)| first_number(counters.split_once(&format!("{name}:")).unwrap().1).unwrap())
    };
    let endpoint = open(Tcp);
    let echo = Remote::spawn_with(&endpoint, Tcp, Role::Echo, LEN, |command| {
        far.enter(command.env("HAWSER_INTERFACE", " First,, 198.51.100.0/24"));
    });
    check_echo(&endpoint, &echo, LEN);
    let [first, second, unnamed] = received();
    assert!(first > LEN / 256 && second > LEN / 256 && unnamed < LEN / 1000, "{:?}", received());

    far.ip("link set second down");
    check_echo(&endpoint, &echo, LEN);
}

fn an_idle_pair_outlives_an_outage_of_over_half_the_timeout() {
    let far = Host::new("far");
    far.cable("only", "192.0.2.1/24", "192.0.2.2/24");
    let mut settings = settings().with_links(&[Tcp]);
    settings.host_timeout = Duration::from_secs(12);
    let endpoint = Endpoint::with_settings(&settings).unwrap();
    let echo = Remote::spawn_with(&endpoint, Tcp, Role::Echo, SHORT, |command| far.enter(command));
    check_echo(&endpoint, &echo, SHORT);
    // The outage begins just before the first keep-alive, whose count began with the last message.
    assert!(endpoint.next_failure(Duration::from_millis(3700)).is_none());
    far.ip("link set only down");
    assert!(endpoint.next_failure(Duration::from_millis(7500)).is_none());
    far.ip("link set only up");
    check_echo(&endpoint, &echo, SHORT);
}

fn a_firewall_that_refuses_on_one_network_is_no_death() {
    let far = Host::new("far");
    far.cable("first", "192.0.2.1/24", "192.0.2.2/24");
    far.cable("second", "198.51.100.1/24", "198.51.100.2/24");
    let endpoint = open(Tcp);
    let echo = Remote::spawn_with(&endpoint, Tcp, Role::Echo, SHORT, |command| far.enter(command));
    for refusing in ["first", "second"] {
        check_echo(&endpoint, &echo, SHORT);
        let rules = format!(
            "flush ruleset; add table ip wall; add chain ip wall input {{ type filter hook input priority 0; }}; \
             add rule ip wall input iifname {refusing} ip protocol tcp reject with tcp reset"
        );
        let mut firewall = Command::new("nft");
        far.enter(firewall.arg(rules));
        assert!(firewall.status().unwrap().success());
    }
    check_echo(&endpoint, &echo, SHORT);
    assert!(endpoint.peer_info(echo.peer).unwrap().failovers > 0);
}

fn listeners_keep_to_the_port_range() {
    let mut settings = settings().with_links(&[Shm, Tcp]);
    settings.ports = Some(5000..=5002);
    let _endpoints = [(); 3].map(|()| Endpoint::with_settings(&settings).unwrap());
    (5000..=5002).for_each(|port| drop(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()));
    assert!(Endpoint::with_settings(&settings).unwrap_err().to_string().contains("HAWSER_PORTS"));
}

fn containers_that_share_a_folder_use_shm() {
    let (container, folder) = (Host::new("container"), tempfile::tempdir().unwrap());
    let mut settings = settings().with_links(&[Shm, Tcp]);
    settings.shm_dir = Some(folder.path().into());
    let endpoint = Endpoint::with_settings(&settings).unwrap();

    let apart = Remote::spawn_with(&endpoint, Shm, Role::Echo, LONG, |command| container.enter(command));
    let failure = failure_of(apart.peer, &apart.address, endpoint.send(apart.peer, tags::DATA, &[]));
    assert!(failure.to_string().contains("HAWSER_SHM_DIR"), "{failure}");

    let sharing = Remote::spawn_with(&endpoint, Shm, Role::Echo, LONG, |command| {
        container.enter(command.env("HAWSER_SHM_DIR", folder.path()));
    });
    check_echo(&endpoint, &sharing, LONG);
    assert_eq!(endpoint.link(sharing.peer), Some(Shm));
    endpoint.close().unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "only the open endpoint has a socket there");

    settings.shm_dir = Some(folder.path().join("missing"));
    assert!(Endpoint::with_settings(&settings).unwrap_err().to_string().contains("HAWSER_SHM_DIR"));
}

fn a_silent_host_is_given_up_in_time_and_a_stopped_rank_is_not() {
    const LIMIT: Duration = Duration::from_secs(6);
    let [failing, sound, later] = ["failing", "sound", "later"].map(Host::new);
    later.cable("third", "203.0.113.1/24", "203.0.113.2/24");
    failing.cable("first", "192.0.2.1/24", "192.0.2.2/24");
    sound.cable("second", "198.51.100.1/24", "198.51.100.2/24");
    let mut settings = settings().with_links(&[Tcp]);
    settings.host_timeout = LIMIT;
    let endpoint = Endpoint::with_settings(&settings).unwrap();
    let [idle, busy, stopped, stranded] = [&failing, &failing, &sound, &later]
        .map(|host| Remote::spawn_with(&endpoint, Tcp, Role::Sink, LONG, |command| host.enter(command)));
    endpoint.connect_all(&[idle.peer, busy.peer, stopped.peer, stranded.peer], Duration::MAX).unwrap();

    stopped.stop();
    stranded.stop();
    failing.ip("address flush dev first");
    let since = Instant::now();
    // More than a socket takes, so that the stopped rank's window fills.
    let send = |to: &Remote| endpoint.start_send(to.peer, tags::DATA, vec![0; LONG / 2], Completion::Delivered);
    let (lost, mut delayed) = (send(&busy), [(); 4].map(|()| send(&stopped)));
    let [.., mut stuck] = [(); 4].map(|()| send(&stranded));
    let unanswered = endpoint.start_recv(Selector::tagged(tags::UNUSED).from(idle.peer), vec![]);
    assert_eq!(failure_of(busy.peer, &busy.address, lost.wait().0).kind, FailureKind::Broken);
    assert!(since.elapsed() > LIMIT / 2);
    assert_eq!(failure_of(idle.peer, &idle.address, unanswered.wait().0).kind, FailureKind::Broken);
    assert!(since.elapsed() < 2 * LIMIT);

    assert!(!delayed[3].test_for(LIMIT / 3));
    stopped.resume();
    delayed.into_iter().for_each(|send| send.wait().0.unwrap());

    // Older kernels probe a window that has long been full too rarely to tell in time.
    if fs::exists("/proc/sys/net/ipv4/tcp_rto_max_ms").unwrap() {
        later.ip("address flush dev third");
        assert!(stuck.test_for(2 * LIMIT));
        assert_eq!(failure_of(stranded.peer, &stranded.address, stuck.wait().0).kind, FailureKind::Broken);
    }
}
