//! The DAT provider, as libdat2 loads it from an installed tree: under Debian's unmodified dapl2-utils, and from C.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

mod host;

use std::fs;
use std::path::{Path, PathBuf};

use host::{Host, Pair};
use test_support::{SOURCE, finish, succeed, within};

/// Each program has a test of its own, so on a device, where all share one network, no two want the same qualifier.
macro_rules! on_every_adapter {
    ($($program:ident),+) => {$(
        mod $program {
            #[test]
            fn shm() {
                super::$program(&super::Host::isolated("shm"));
            }

            #[test]
            fn tcp() {
                super::$program(&super::Host::isolated("tcp"));
            }

            #[test]
            #[ignore = "needs an RDMA device: run scripts/test-verbs"]
            fn verbs() {
                super::Host::each_with_device(super::$program);
            }
        }
    )+};
}

on_every_adapter!(dapltest, dtest, dtestcm, dtestsrq, dtestx);

fn dtest(host: &Host) {
    const PASSED: &str = "DAPL Test Complete. PASSED";
    // Each side reads without waiting for the other to refill its buffer, so the text may be the old one or the new.
    let whole = [PASSED, "RDMA read buffer contains", "Message PingPong"];
    let modes: [(&str, &[&str]); 5] = [
        ("-B 10 -b 4096", &whole),
        ("-w -B 20 -b 100000", &[PASSED]),
        ("-p -B 10 -b 100000", &whole),
        ("-c -B 10 -b 4096", &whole),
        ("-D -B 50 -b 5000", &[PASSED]),
    ];
    for (options, wanted) in &modes[..if host.has_device() { 2 } else { modes.len() }] {
        host.start_pair(&format!("dtest {options}"), "").say(wanted);
    }
}

fn dtestx(host: &Host) {
    host.start_pair("dtestx -p", "").say(&["immed/atomic test PASSED", "DCNT_EP_POST_FETCH_ADD = 2"]);
    for options in ["-u", "-U 3 -m"].iter().filter(|_| host.has_datagrams()) {
        host.start_pair(&format!("dtestx {options}"), "-c").say(&["UD test PASSED"]);
    }
}

fn dtestcm(host: &Host) {
    let modes = [("-w", true), ("-m", !host.has_device()), ("-w -u", host.has_datagrams())];
    for (options, _) in modes.iter().filter(|(_, applies)| *applies) {
        let pair = host.start_pair(&format!("dtestcm -p 25300 -c 20 -b 10 {options}"), "");
        pair.say(&["ALL 20 CONNECTED", "DAPL Connection Test Complete."]);
    }
}

fn dtestsrq(host: &Host) {
    let modes =
        [("", "RC SRQ", true), ("-S 0", "RC none SRQ", !host.has_device()), ("-u", "UD SRQ", host.has_datagrams())];
    for (options, kind, _) in modes.iter().filter(|(.., applies)| *applies) {
        let line = format!("dtestsrq -P {} -p 25400 -c 4 -B 10 -t 3 -b 1024 {options}", host.adapter);
        let mut server = host.start(&line);
        server.until(|output| output.contains("Accepting"));
        let client = host.start(&format!("{line} -h {}", host.ip));
        Pair([client, server]).say(&[&format!("DAPL {kind} Test Complete.")]);
    }
}

fn dapltest(host: &Host) {
    let (adapter, count) = (&host.adapter, if host.has_device() { 10 } else { 100 });
    let mut server = host.start(&format!("dapltest -T S -D {adapter}"));
    let clients = [
        ("T", format!("-i {count} -t 2 -w 2 -V client SR 4096 2 server SR 4096 2"), "----- Stats ----"),
        (
            "T",
            format!("-i {count} -V -P client RW 4096 1 server RR 1024 1 client SR 256 1 server SR 256 1"),
            "----- Stats ----",
        ),
        ("P", format!("-i {count} -p 8 -m p RW 65536 1"), "raw: RW"),
        ("P", format!("-i {count} -p 8 -m b RR 4096 2"), "raw: RR"),
        ("Q", String::new(), "Client Exiting"),
    ];
    for (served, (test, options, wanted)) in clients.iter().enumerate() {
        server.until(|output| output.matches("Service Point Ready").count() > served);
        host.start(&format!("dapltest -T {test} -s {} -D {adapter} {options}", host.ip)).says(&[wanted]);
    }
    server.says(&["Transaction Test Finished", "DT_cs_Server"]);

    // The last limit test registers ever more memory, up to 1 GiB, which takes an emulated card long to pin.
    let tests = if host.has_device() {
        "limit_ia limit_pz limit_cno limit_evd limit_ep limit_rsp limit_psp limit_lmr limit_rpost"
    } else {
        ""
    };
    let made = [
        "IAs opened",
        "PZs created",
        "CNOs created",
        "EVDs created",
        "EPs created",
        "RSPs created",
        "PSPs created",
        "LMRs created",
        "posted per EP",
    ];
    let wanted = made.map(|what| format!("{what}: {count}\n"));
    host.start(&format!("dapltest -T L -D {adapter} -w 8 -m {count} {tests}"))
        .says(&wanted.each_ref().map(String::as_str));
}

fn compile(host: &Host, source: &str) -> PathBuf {
    let program = host.tree.scratch().join("program");
    let mut cc = within(120, "cc");
    cc.args(["-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&program);
    succeed(cc.arg(Path::new(SOURCE).join(source)).arg("-ldat2"));
    program
}

#[test]
fn the_other_calls_work_and_wrong_ones_get_dats_codes() {
    let host = Host::isolated("shm");
    let program = compile(&host, "tests/udapl/calls.c");
    for adapter in ["hawser-shm", "hawser-tcp"] {
        assert_eq!(succeed(host.command(&program).arg(adapter)).stdout, "all passed\n");
    }
}

#[test]
fn the_example_is_clean_under_valgrind() {
    let host = Host::isolated("shm");
    let program = compile(&host, "examples/dat_rdma.c");
    for adapter in ["hawser-shm", "hawser-tcp"] {
        let mut valgrind = host.command("valgrind");
        valgrind.args([
            "--quiet",
            "--error-exitcode=9",
            "--leak-check=full",
            "--errors-for-leak-kinds=definite,indirect",
        ]);
        let outcome = succeed(valgrind.args(["--show-leak-kinds=definite,indirect"]).arg(&program).arg(adapter));
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("the server's memory now says: written from afar\n", ""));
    }
}

#[test]
fn a_line_of_the_users_own_follows_the_tree_and_udapls_variables_reach_it() {
    let host = Host::isolated("tcp");
    let (program, file) = (compile(&host, "examples/dat_rdma.c"), host.tree.prefix().join("etc/hawser/dat.conf"));
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("hawser-tcp", "ofa-v2-ib0")).unwrap();
    succeed(host.command(&program).arg("ofa-v2-ib0").env("DAPL_SCM_NETDEV", "lo"));
    let outcome = finish(host.command(&program).arg("ofa-v2-ib0").env("DAPL_SCM_NETDEV", "absent0"));
    assert!(!outcome.status.success() && outcome.stderr.contains("absent0 is missing"), "{outcome:?}");
}
