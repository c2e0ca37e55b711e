//! Ports and paths, on Soft-RoCE devices that each test makes and cables for itself.
//!
//! They mostly wait, and so run all at once. Each has its own subnets, 198.18.N.0/24, and names that end in its N.

use std::ffi::{CStr, CString};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, ptr, thread};

use hawser_transport::LinkKind::{Tcp, Verbs};
use hawser_transport::{Completion, Endpoint, LinkKind, RegionOptions, Selector, Settings};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::harness::hosts::{Host, ip};
use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, failure_of, log, payload, tags, unchosen_settings};

test_on!([verbs_scm]:
    two_cards_on_unconnected_subnets_work_with_no_setting,
    a_silent_path_gives_way_to_the_next_port,
    a_host_that_no_path_reaches_gets_tcp_and_one_warning,
    a_job_survives_a_20_s_flap_of_its_only_cable,
    a_path_that_works_outlives_the_management_network_and_a_dead_one_is_found,
    traffic_leaves_one_wire_then_both_and_goes_back,
    after_two_wires_fail_together_traffic_goes_back_to_the_one_it_never_used,
    an_address_may_return_under_another_gid_index,
    the_interface_steers_the_choice_and_a_port_with_no_address_comes_last,
);

/// A device, whose network interface has the same name.
struct Card {
    name: &'static str,
    ip: &'static str,
}

fn cable(arguments: &[&str]) {
    assert!(Command::new("cable").args(arguments).status().unwrap().success(), "cable {arguments:?}");
}

impl Card {
    fn new(name: &'static str, ip: &'static str, switch: &str) -> Self {
        cable(&["add", name, name, &format!("{ip}/24"), switch]);
        Self { name, ip }
    }

    /// Has its kernel take `other` for a neighbour, so that only a packet can show that it is none.
    fn believe_in(&self, other: &Self) {
        ip(&format!("neighbour replace {} lladdr 02:00:00:00:00:01 dev {}", other.ip, self.name));
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        cable(&["remove", self.name, self.name]);
    }
}

fn settings_with(variables: &[(&str, &str)]) -> Settings {
    let lookup = |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.into());
    dapl_core::Settings::from_lookup(&lookup).unwrap().with_links(&[Verbs, Tcp]).into()
}

fn open_on(devices: &str) -> Endpoint {
    Endpoint::with_settings(&settings_with(&[("HAWSER_DEVICE", devices)])).unwrap()
}

/// Has a remote use only the devices that the test gives it.
fn on_own_devices(command: &mut Command) -> &mut Command {
    command.env_remove("RXE_DEVICES").env_remove("HAWSER_DEVICE")
}

#[track_caller]
fn check_echo(endpoint: &Endpoint, echo: &Remote, len: usize) {
    let (sent, mut buffer) = (payload(1, len), vec![0; len]);
    endpoint.send(echo.peer, tags::DATA, &sent).unwrap();
    endpoint.recv(Selector::tagged(tags::DATA).from(echo.peer), &mut buffer).unwrap();
    assert!(buffer == sent);
}

/// Sends a long message each way, and returns the link and the path that the first took.
#[track_caller]
fn exchange(from: &Endpoint, to: &Endpoint) -> (Option<LinkKind>, Option<String>) {
    for (from, to) in [(from, to), (to, from)] {
        let (sent, mut received) = (payload(1, LONG / 8), vec![0; LONG / 8]);
        let send = from.start_send(from.insert(to.address()).unwrap(), tags::DATA, sent.clone(), Completion::Buffered);
        to.recv(tags::DATA, &mut received).unwrap();
        assert!(send.wait().0.is_ok() && received == sent);
    }
    let info = from.peer_info(from.insert(to.address()).unwrap()).unwrap();
    (info.link, info.rdma_path)
}

/// A folder with the device files of only these cards.
fn device_files(cards: [&Card; 2]) -> CString {
    let folder = format!("/dev/only-{}", cards[0].name);
    fs::create_dir_all(&folder).unwrap();
    for entry in fs::read_dir("/sys/class/infiniband_verbs").unwrap().map(Result::unwrap) {
        let (device, file) = (fs::read_to_string(entry.path().join("ibdev")), entry.file_name());
        if device.is_ok_and(|device| cards.iter().any(|card| card.name == device.trim())) {
            let file = file.display();
            fs::hard_link(format!("/dev/infiniband/{file}"), format!("{folder}/{file}")).unwrap();
        }
    }
    CString::new(folder).unwrap()
}

/// Gives this thread, and those that it starts, only the cards in `folder` and only this core.
fn become_host(folder: &CStr, core: usize) -> io::Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores)?;
    // SAFETY: the paths end in zeros, and a bind mount reads neither a type nor data.
    let has_failed = unsafe {
        libc::unshare(libc::CLONE_NEWNS) != 0
            || libc::mount(folder.as_ptr(), c"/dev/infiniband".as_ptr(), ptr::null(), libc::MS_BIND, ptr::null()) != 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn two_cards_on_unconnected_subnets_work_with_no_setting(link: LinkKind) {
    let near = [Card::new("near-x1", "198.18.1.1", "x1"), Card::new("near-y1", "198.18.101.1", "y1")];
    let far = [Card::new("far-x1", "198.18.1.2", "x1"), Card::new("far-y1", "198.18.101.2", "y1")];
    let (near_files, far_files) = (device_files(near.each_ref()), device_files(far.each_ref()));
    become_host(&near_files, 0).unwrap();
    let endpoint = Endpoint::with_settings(&unchosen_settings().with_links(&[Verbs, Tcp])).unwrap();
    assert!(endpoint.rdma_port().unwrap().ends_with("this core's turn among 2 equal ports"));
    // On the other core, it prefers the other subnet.
    let echo = Remote::spawn_with(&endpoint, link, Role::Echo, LONG, |command| {
        // SAFETY: three system calls, which neither allocate nor lock.
        unsafe { on_own_devices(command).pre_exec(move || become_host(&far_files, 1)) };
    });
    check_echo(&endpoint, &echo, LONG / 8);
    assert_eq!(endpoint.peer_info(echo.peer).unwrap().rdma_path.unwrap(), "near-x1:1 to 198.18.1.2");
    assert_eq!(log::lines(), [""; 0]);
}

fn a_silent_path_gives_way_to_the_next_port(_: LinkKind) {
    let (astray, _joined) = (Card::new("astray2", "198.18.2.1", "x2"), Card::new("joined2", "198.18.2.2", "y2"));
    let far = Card::new("far2", "198.18.2.3", "y2");
    astray.believe_in(&far);
    far.believe_in(&astray);
    let settings = settings_with(&[("HAWSER_DEVICE", "astray2, joined2"), ("HAWSER_INTERFACE", "astray2")]);
    let endpoint = Endpoint::with_settings(&settings).unwrap();
    assert!(endpoint.rdma_port().unwrap().starts_with("astray2:1"));
    assert_eq!(exchange(&endpoint, &open_on("far2")), (Some(Verbs), Some("joined2:1 to 198.18.2.3".into())));
    assert_eq!(exchange(&open_on("far2"), &endpoint), (Some(Verbs), Some("far2:1 to 198.18.2.2".into())));
    assert_eq!(log::lines(), [""; 0]);
}

fn a_host_that_no_path_reaches_gets_tcp_and_one_warning(_: LinkKind) {
    let (near, far) = (Card::new("near3", "198.18.3.1", "x3"), Card::new("far3", "198.18.3.2", "y3"));
    // At first the search for the neighbour fails. Once the kernels believe in each other, only the probe can.
    for cause in ["the peer cannot find a path", "its card does not answer"] {
        let endpoint = open_on("near3");
        for other in [(); 2].map(|()| open_on("far3")) {
            assert_eq!(exchange(&endpoint, &other), (Some(Tcp), None));
        }
        let [warning] = &log::lines()[..] else { panic!("{:?}", log::lines()) };
        assert!(warning.contains("over tcp") && warning.contains(&format!("near3:1 to 198.18.3.2: {cause}")));
        log::clear();
        near.believe_in(&far);
        far.believe_in(&near);
    }
}

/// An echo on another host, which a card and a management network join to the test's.
struct TwoHosts {
    echo: Remote,
    endpoint: Endpoint,
    far_card: Card,
    _near_card: Card,
    management: String,
}

impl TwoHosts {
    fn new([near_card, far_card]: [Card; 2], number: u8, host_timeout: &str) -> Self {
        let (far, management) = (Host::new(far_card.name), format!("management{number}"));
        far.cable(&management, &format!("198.19.{number}.1/24"), &format!("198.19.{number}.2/24"));
        let variables = |card: &Card| {
            [("HAWSER_DEVICE", card.name), ("HAWSER_INTERFACE", &*management), ("HAWSER_HOST_TIMEOUT", host_timeout)]
        };
        let endpoint = Endpoint::with_settings(&settings_with(&variables(&near_card))).unwrap();
        let echo = Remote::spawn_with(&endpoint, Verbs, Role::Echo, LONG, |command| {
            far.enter(on_own_devices(command).envs(variables(&far_card)));
        });
        check_echo(&endpoint, &echo, SHORT);
        Self { echo, endpoint, far_card, _near_card: near_card, management }
    }
}

impl Drop for TwoHosts {
    fn drop(&mut self) {
        ip(&format!("netns delete {}", self.far_card.name));
    }
}

fn a_job_survives_a_20_s_flap_of_its_only_cable(_: LinkKind) {
    let cards = [Card::new("near4", "198.18.4.1", "x4"), Card::new("far4", "198.18.4.2", "x4")];
    let TwoHosts { echo, endpoint, far_card, management, .. } = &TwoHosts::new(cards, 4, "auto");
    cable(&["pull", far_card.name]);
    ip(&format!("link set {management} down"));
    let (sent, buffer) = (payload(4, LONG / 8), vec![0; LONG / 8]);
    let _send = endpoint.start_send(echo.peer, tags::DATA, sent.clone(), Completion::Buffered);
    let mut answer = endpoint.start_recv(Selector::tagged(tags::DATA).from(echo.peer), buffer);
    assert!(!answer.test_for(Duration::from_secs(20)));
    cable(&["plug", far_card.name]);
    ip(&format!("link set {management} up"));
    let (status, received) = answer.wait();
    assert!(status.is_ok() && received == sent, "{status:?}");
    check_echo(endpoint, echo, SHORT);
    assert_eq!(endpoint.link(echo.peer), Some(Verbs));
}

fn a_path_that_works_outlives_the_management_network_and_a_dead_one_is_found(_: LinkKind) {
    const LIMIT: Duration = Duration::from_secs(6);
    let cards = [Card::new("near5", "198.18.5.1", "x5"), Card::new("far5", "198.18.5.2", "x5")];
    let TwoHosts { echo, endpoint, far_card, management, .. } = &TwoHosts::new(cards, 5, "6");
    ip(&format!("link set {management} down"));
    let mut unanswered = endpoint.start_recv(Selector::tagged(tags::UNUSED).from(echo.peer), vec![]);
    assert!(!unanswered.test_for(LIMIT * 3 / 2));
    check_echo(endpoint, echo, SHORT);

    cable(&["pull", far_card.name]);
    assert!(unanswered.test_for(2 * LIMIT));
    failure_of(echo.peer, &echo.address, unanswered.wait().0);
}

fn traffic_leaves_one_wire_then_both_and_goes_back(_: LinkKind) {
    let _near = [Card::new("near-x8", "198.18.8.1", "x8"), Card::new("near-y8", "198.18.108.1", "y8")];
    let _far = [Card::new("far-x8", "198.18.8.2", "x8"), Card::new("far-y8", "198.18.108.2", "y8")];
    let (near, far) = (open_on("near-x8,near-y8"), open_on("far-x8,far-y8"));
    let (target, region) =
        (near.insert(far.address()).unwrap(), far.register([0], RegionOptions::default().uncounted()).unwrap());
    // The owner clears the byte, so it would see a put that landed twice.
    let take_byte = || {
        let mut byte = [0];
        region.read(0, &mut byte).unwrap();
        region.write(0, &[0]).unwrap();
        byte == [1]
    };
    let put = || near.start_put(target, region.start(), vec![1], None);
    let put_once = || assert!(put().wait().0.is_ok() && take_byte());
    let (_, first) = exchange(&near, &far);
    let [first, second] = if first.unwrap().contains("x8") { ["far-x8", "far-y8"] } else { ["far-y8", "far-x8"] };
    (0..3).for_each(|_| put_once());

    cable(&["pull", first]);
    put_once();
    let (link, path) = exchange(&near, &far);
    assert!(link == Some(Verbs) && path.unwrap().contains(&second["far".len()..]));
    (0..3).for_each(|_| put_once());
    // Now only the answers are lost, so the put lands and its writer cannot know.
    let own_address = if second == "far-x8" { "198.18.8.1" } else { "198.18.108.1" };
    ip(&format!("neighbour replace {own_address} lladdr 02:00:00:00:00:01 dev {second}"));
    let (mut unanswered, mut sightings) = (put(), 0);
    while !unanswered.test_for(Duration::from_millis(20)) {
        sightings += u32::from(take_byte());
    }
    assert!(unanswered.wait().0.is_ok() && sightings == 1 && !take_byte(), "{sightings}");
    assert_eq!(exchange(&near, &far).0, Some(Tcp));

    cable(&["plug", first]);
    await_return_to_verbs(&near, &far);
}

fn after_two_wires_fail_together_traffic_goes_back_to_the_one_it_never_used(_: LinkKind) {
    let _near = [Card::new("near-x9", "198.18.9.1", "x9"), Card::new("near-y9", "198.18.109.1", "y9")];
    let _far = [Card::new("far-x9", "198.18.9.2", "x9"), Card::new("far-y9", "198.18.109.2", "y9")];
    let (near, far) = (open_on("near-x9,near-y9"), open_on("far-x9,far-y9"));
    let (_, path) = exchange(&near, &far);
    let [used, unused] = if path.unwrap().contains("x9") { ["far-x9", "far-y9"] } else { ["far-y9", "far-x9"] };
    cable(&["pull", unused]);
    cable(&["pull", used]);
    assert_eq!(exchange(&near, &far).0, Some(Tcp));
    cable(&["plug", unused]);
    await_return_to_verbs(&near, &far);
}

fn await_return_to_verbs(near: &Endpoint, far: &Endpoint) {
    let (peer, deadline) = (near.insert(far.address()).unwrap(), Instant::now() + Duration::from_secs(60));
    while near.link(peer) != Some(Verbs) {
        assert!(Instant::now() < deadline, "{:?}", log::lines());
        thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(exchange(near, far).0, Some(Verbs));
}

fn an_address_may_return_under_another_gid_index(_: LinkKind) {
    let _cards = [Card::new("near6", "198.18.6.1", "x6"), Card::new("far6", "198.18.6.2", "x6")];
    let endpoint = open_on("near6");
    let before = endpoint.rdma_port().unwrap();
    ip("address delete 198.18.6.1/24 dev near6");
    // It takes the index that has come free.
    ip("address add 2001:db8::6/64 dev near6 nodad");
    ip("address add 198.18.6.1/24 dev near6");
    let deadline = Instant::now() + Duration::from_secs(30);
    while endpoint.rdma_port().is_some_and(|now| now == before || !now.contains("198.18.6.1")) {
        assert!(Instant::now() < deadline, "{before} became {:?}", endpoint.rdma_port());
        thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(exchange(&endpoint, &open_on("far6")).0, Some(Verbs));
}

fn the_interface_steers_the_choice_and_a_port_with_no_address_comes_last(_: LinkKind) {
    let _cards =
        [("a7", "198.18.7.1"), ("b7", "198.18.7.2"), ("c7", "198.18.7.3")].map(|(name, ip)| Card::new(name, ip, "x7"));
    ip("address delete 198.18.7.1/24 dev a7");
    let choice = |variables| Verbs.probe(&settings_with(variables)).unwrap();
    for core in 0..2 {
        let mut cores = CpuSet::new();
        cores.set(core);
        sched_setaffinity(None, &cores).unwrap();
        let found = choice(&[("HAWSER_DEVICE", "a7,b7")]);
        assert!(found.starts_with("b7:1") && found.contains("the only port with an IP address"), "{found}");
        let found = choice(&[("HAWSER_DEVICE", "b7,c7"), ("HAWSER_INTERFACE", "c7")]);
        assert!(found.starts_with("c7:1") && found.contains("HAWSER_INTERFACE"), "{found}");
    }
}
