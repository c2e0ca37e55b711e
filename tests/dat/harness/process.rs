//! Other processes, made by running the current test again with a role.

use std::env;
use std::io::{self, Read};
use std::process::{self, Child, Stdio};

use dapl_core::{ConnectionEvent, IaAddress, Psp, Target};

use super::{Side, World};

const DIAL: &str = "DAT_TEST_DIAL";

/// Runs `body` where no other test opens descriptors, starts threads or forks. A simulation needs no such place.
pub fn in_own_process(world: &World, body: impl FnOnce()) {
    if world.network.is_some() { body() } else { test_support::in_own_process(body) }
}

/// A connected peer that can be stopped or killed. It posts nothing.
pub enum FarPeer<'w> {
    Process(Child),
    Simulated(Box<Side<'w>>),
}

impl<'w> FarPeer<'w> {
    /// Must come first in its test: in the peer's process it does not return.
    pub fn connect(world: &'w World) -> (Side<'w>, Self) {
        if world.network.is_some() {
            let (peer, near) = world.pair();
            return (near, Self::Simulated(Box::new(peer)));
        }
        let near = world.node().side();
        if let Ok(target) = env::var(DIAL) {
            let (address, qualifier): (Vec<u8>, u16) = serde_json::from_str(&target).unwrap();
            let target = Target { address: IaAddress::from_bytes(&address).unwrap(), qualifier, secret: None };
            near.ep.connect(&target, &[], None).unwrap();
            // The helper thread serves the connection until the test closes this pipe or dies.
            io::stdin().read_to_end(&mut Vec::new()).unwrap();
            process::exit(0);
        }
        let psp = Psp::new(&near.ia, &near.requests, None, None).unwrap();
        let Target { address, qualifier, .. } = world.target(&psp);
        let target = serde_json::to_string(&(&address.to_bytes()[..], qualifier)).unwrap();
        let mut command = test_support::rerun_this_test();
        let peer =
            Self::Process(command.env(DIAL, target).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        near.request().accept(&near.ep, &[]).unwrap();
        assert_is!(near.connection_event(), ConnectionEvent::Established(_));
        (near, peer)
    }

    /// It stays connected, and answers nothing from now on.
    pub fn stop(&self) {
        match self {
            Self::Simulated(side) => side.world.network.as_ref().unwrap().silence(side.ia.address()),
            Self::Process(child) => test_support::stop(child),
        }
    }

    pub fn kill(&mut self) {
        match self {
            Self::Simulated(side) => side.world.network.as_ref().unwrap().kill(side.ia.address()),
            Self::Process(child) => child.kill().unwrap(),
        }
    }
}

impl Drop for FarPeer<'_> {
    fn drop(&mut self) {
        if let Self::Process(child) = self {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}
