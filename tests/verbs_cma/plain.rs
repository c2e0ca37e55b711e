//! Connections to and from `plain.c`, which uses librdmacm as any program does.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use dapl_core::ConnectionEvent::{Disconnected, Established, NonPeerRejected, PeerRejected};
use dapl_core::{Close, IaAddress, Qualifiers, Secret, Target};

use crate::node::{Node, device_ip, reads};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plain");
    let mut compile = Command::new("cc");
    compile.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(&program);
    compile.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verbs_cma/plain.c")).args(["-lrdmacm", "-libverbs"]);
    assert!(compile.status().unwrap().success());
    program
});

/// It has a deadline of its own.
struct Plain {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Plain {
    fn start(role: &str, port: u16, private_data: &[u8]) -> Self {
        let mut command = Command::new(&*PROGRAM);
        command.args([role, &device_ip().to_string(), &port.to_string(), &hex(private_data)]);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn listen(role: &str, private_data: &[u8]) -> (Self, Target) {
        let mut plain = Self::start(role, 0, private_data);
        let qualifier = plain.reports("listening")["local"].parse().unwrap();
        (plain, Target { address: IaAddress::from_ip(device_ip()), qualifier, secret: None })
    }

    /// The fields of its next line, which must be about `step`.
    #[track_caller]
    fn reports(&mut self, step: &str) -> HashMap<String, String> {
        let line = self.lines.next().expect("it has ended").unwrap();
        assert!(line.starts_with(step), "`{line}` is not `{step}`");
        line.split(' ')
            .filter_map(|field| field.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Private data that fills a message of `room` bytes or does not, and the same as it arrives.
fn private_data(seed: u64, room: usize, full: bool) -> (Vec<u8>, Vec<u8>) {
    let mut arrives = vec![0; room];
    let sent = &mut arrives[..if full { room } else { 5 }];
    fastrand::Rng::with_seed(seed).fill(sent);
    (sent.to_vec(), arrives)
}

/// A plain program's view of the connection's ports, as its peer must see them.
fn mirrored(report: &HashMap<String, String>) -> Option<Qualifiers> {
    Some(Qualifiers { local: report["remote"].parse().unwrap(), remote: report["local"].parse().unwrap() })
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn hawser_connects_to_a_plain_listener_with_private_data_intact() {
    let node = Node::new();
    for full in [true, false] {
        let ((request, as_request), (accept, as_accept)) = (private_data(1, 56, full), private_data(2, 196, full));
        let ((mut plain, target), side) = (Plain::listen("accept", &accept), node.side());
        side.ep.set_read_limits(reads(3, 9)).unwrap();
        side.ep.connect(&target, &request, None).unwrap();
        let heard = plain.reports("request");
        assert_eq!([&heard["data"], &heard["in"], &heard["out"]], [&hex(&as_request), "9", "3"]);
        assert_eq!(side.event(), Established(as_accept));
        assert_eq!((side.ep.qualifiers(), side.ep.read_limits()), (mirrored(&heard), reads(3, 2)));
        plain.reports("established");
        assert_eq!(plain.reports("wrote")["status"], "0");
        side.ep.disconnect(Close::Abrupt).unwrap();
        plain.reports("disconnected");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_plain_requester_connects_to_hawser_with_private_data_intact() {
    let node = Node::new();
    let psp = node.listen(None, None);
    for full in [true, false] {
        let ((request, as_request), (accept, as_accept)) = (private_data(3, 56, full), private_data(4, 196, full));
        let (mut plain, side) = (Plain::start("connect", psp.qualifier(), &request), node.side());
        side.ep.set_read_limits(reads(4, 16)).unwrap();
        let cr = node.request();
        assert_eq!(cr.private_data(), as_request);
        cr.accept(&side.ep, &accept).unwrap();
        let heard = plain.reports("established");
        assert_eq!([&heard["data"], &heard["in"], &heard["out"]], [&hex(&as_accept), "2", "4"]);
        assert_eq!(side.event(), Established(Vec::new()));
        assert_eq!((side.ep.qualifiers(), side.ep.read_limits()), (mirrored(&heard), reads(4, 2)));
        assert_eq!(plain.reports("wrote")["status"], "0");
        drop(plain);
        assert_eq!(side.event(), Disconnected);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn rejects_carry_private_data_to_and_from_a_plain_program() {
    let node = Node::new();
    let psp = node.listen(None, None);
    for full in [true, false] {
        let (reject, arrives) = private_data(5, 148, full);
        let mut requester = Plain::start("connect", psp.qualifier(), &[]);
        node.request().reject(&reject).unwrap();
        let heard = requester.reports("rejected");
        assert_eq!([&heard["status"], &heard["data"]], ["28", &hex(&arrives)]);

        let ((_listener, target), side) = (Plain::listen("reject", &reject), node.side());
        side.ep.connect(&target, &[], None).unwrap();
        assert_eq!(side.event(), PeerRejected(arrives));
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_plain_program_cannot_pass_for_a_holder_of_the_secret() {
    let (node, secret) = (Node::new(), Secret::random().ok());
    let psp = node.listen(None, secret);
    Plain::start("connect", psp.qualifier(), b"let me in").reports("rejected");
    assert!(node.requests.dequeue().unwrap().is_none());

    let ((_listener, target), side) = (Plain::listen("accept", b"come in"), node.side());
    side.ep.connect(&Target { secret, ..target }, &[], None).unwrap();
    assert!(matches!(side.event(), NonPeerRejected(why) if why.contains("secret")));
}
