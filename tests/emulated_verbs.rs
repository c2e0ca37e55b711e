//! Device events, from a Soft-RoCE device that the test makes and unplugs.
//!
//! It is a program of its own, since other tests must not meet that device.
#![cfg(feature = "verbs")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use dapl_core::{ConnectionEvent, DeviceEvent, Ep, Evd, Event, Ia, LinkKind, Psp, Pz, Settings};

fn run(command: &str) {
    let mut words = command.split(' ');
    assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success(), "{command}");
}

fn next(evd: &Evd) -> Event {
    evd.wait(1, Some(Duration::from_secs(30))).unwrap().event.expect("no event came")
}

/// A veth pair. The device on it goes with it.
struct Cable;

impl Cable {
    fn with_device() -> Self {
        run("ip link add hawser0 type veth peer name hawser1");
        let cable = Self;
        run("ip address add 198.51.100.1/24 dev hawser0");
        run("ip link set hawser0 up");
        run("ip link set hawser1 up");
        run("rdma link add hawser type rxe netdev hawser0");
        cable
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        run("ip link delete hawser0");
    }
}

#[test]
#[ignore = "needs Soft-RoCE and root: run scripts/test-verbs"]
fn what_happens_to_the_device_comes_to_the_async_evd() {
    let _cable = Cable::with_device();
    // SAFETY: the program's only test has started no thread.
    unsafe { env::set_var("HAWSER_DEVICE", "hawser") };
    let ia = Ia::open(&Settings::from_env().unwrap().with_links(&[LinkKind::Verbs])).unwrap();
    let (pz, evd) = (Pz::new(&ia).unwrap(), Evd::new(&ia, 8).unwrap());
    let psp = Psp::new(&ia, &evd, None, None).unwrap();
    let [a, b] = [(); 2].map(|()| Ep::new(&pz, &evd).unwrap());
    a.connect(psp.target(), &[], None).unwrap();
    let Event::Request(cr) = next(&evd) else { panic!("no request") };
    cr.accept(&b, &[]).unwrap();
    for event in [next(&evd), next(&evd)] {
        assert!(matches!(event, Event::Connection { event: ConnectionEvent::Established(_), .. }), "{event:?}");
    }

    // One cause may raise several events.
    let expect = |wanted: fn(&DeviceEvent) -> bool| {
        iter::repeat_with(|| next(ia.async_evd())).find(|event| matches!(event, Event::Device(event) if wanted(event)));
    };
    run("ip address add 198.51.100.2/24 dev hawser0");
    expect(|event| matches!(event, DeviceEvent::PortChanged(_)));
    run("ip link set hawser1 down");
    expect(|event| *event == DeviceEvent::PortDown);
    run("ip link set hawser1 up");
    expect(|event| *event == DeviceEvent::PortUp);
    assert!(evd.dequeue().unwrap().is_none(), "an idle connection outlasts that");
}
