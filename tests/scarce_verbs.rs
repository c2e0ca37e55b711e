//! A device that runs out of queue pairs, by the limit of a control group.
//!
//! It is a program of its own, since it changes the host and other tests must not meet that limit.
#![cfg(feature = "verbs")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use hawser_transport::{Completion, Endpoint, LinkKind, Manager, Settings};

const SPOKES: usize = 6;
const QUEUE_PAIRS: usize = 3;

/// The device's name, and how many of its objects the group at `folder` has.
fn usage(folder: &Path) -> (String, usize) {
    let text = fs::read_to_string(folder.join("rdma.current")).unwrap();
    let words: Vec<_> = text.split_whitespace().collect();
    (words[0].into(), words[2].strip_prefix("hca_object=").unwrap().parse().unwrap())
}

/// Threads that this one starts afterwards are in the group too.
fn join(folder: &Path) {
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("tasks"), "0").unwrap();
}

fn send(from: &Endpoint, to: &Endpoint, byte: u8) {
    from.send_until(from.insert(to.address()).unwrap(), 7, &[byte], Completion::Delivered).unwrap();
}

fn expect(at: &Endpoint, expected: u8) {
    let mut byte = [0];
    at.recv(7, &mut byte).unwrap();
    assert_eq!(byte, [expected]);
}

#[test]
#[ignore = "needs Soft-RoCE and root: run scripts/test-verbs"]
fn idle_connections_make_way_when_queue_pairs_run_out() {
    // Only the first version of control groups tells the threads of a process apart.
    let root = tempfile::tempdir().unwrap().keep();
    assert!(Command::new("mount").args(["-t", "cgroup", "-o", "rdma", "rdma"]).arg(&root).status().unwrap().success());
    for manager in [Manager::Scm, Manager::Cma, Manager::Ucm] {
        let mut settings = Settings::from_env().unwrap().with_links(&[LinkKind::Verbs]);
        settings.manager = manager;
        let (open, folder) = (|| Endpoint::with_settings(&settings).unwrap(), root.join(format!("{manager:?}")));
        let spokes = [(); SPOKES].map(|()| open());
        let dial_out = || {
            join(&folder);
            let hub = open();
            // The first connection brings the queues that all share.
            send(&hub, &spokes[0], 0);
            let (device, objects) = usage(&folder);
            fs::write(folder.join("rdma.max"), format!("{device} hca_object={}", objects + QUEUE_PAIRS - 1)).unwrap();
            spokes[1..].iter().for_each(|spoke| send(&hub, spoke, 0));
            hub
        };
        let hub = thread::scope(|scope| scope.spawn(dial_out).join().unwrap());
        // The hub's helper, which is in the group, now accepts.
        for (number, spoke) in (0..).zip(&spokes) {
            expect(spoke, 0);
            send(spoke, &hub, number);
        }
        (0..SPOKES as u8).for_each(|number| expect(&hub, number));
        let connected = spokes.iter().filter(|spoke| hub.link(hub.insert(spoke.address()).unwrap()).is_some());
        assert!(connected.count() <= QUEUE_PAIRS && hub.next_failure(Duration::ZERO).is_none(), "{manager:?}");
    }
}
