//! The registration cache on a real device, as the kernel and a peer see it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::process::Command;
use std::{fs, ptr, slice, thread};

use hawser_transport::{Endpoint, LinkKind, probe_registration_cache};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, forbid, log, open, payload, tags};

/// Buffers of this length are cached only on a card with memory windows.
macro_rules! test_on_mlx5 {
    ($($test:ident),* $(,)?) => {
        mod on_cards {$(
            mod $test {
                #[test]
                #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
                fn verbs_scm() {
                    let test = || super::super::$test(hawser_transport::LinkKind::Verbs);
                    test_support::cards::on_each(&["mlx5"], || crate::harness::isolate(test));
                }
            }
        )*}
    };
}

test_on_mlx5!(
    a_thousand_sends_from_one_buffer_register_it_once,
    the_right_bytes_move_after_every_remapping,
    the_right_bytes_move_after_a_heap_trim,
    the_right_bytes_move_after_a_fork,
    unmapped_memory_is_unpinned_while_the_program_computes,
    a_small_limit_evicts_and_then_retries,
    a_limit_that_nothing_fits_is_one_message_and_copies,
    without_userfaultfd_transfers_are_right_and_nothing_stays_registered,
);

/// Long enough to be pulled, and short enough for an emulated device.
const LEN: usize = 128 << 10;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

struct Echo {
    remote: Remote,
    endpoint: Endpoint,
    rounds: u64,
}

impl Echo {
    fn start(link: LinkKind) -> Self {
        let endpoint = open(link);
        Self { remote: Remote::spawn(&endpoint, link, Role::Echo, LONG), endpoint, rounds: 0 }
    }

    /// Sends new bytes from `buffer` and receives them into it. Either way a stale registration gives other bytes.
    #[track_caller]
    fn check(&mut self, buffer: &mut [u8], when: &str) {
        self.rounds += 1;
        let expected = payload(self.rounds, buffer.len());
        buffer.copy_from_slice(&expected);
        self.endpoint.send(self.remote.peer, tags::DATA, buffer).unwrap();
        buffer.fill(0);
        self.endpoint.recv(tags::DATA, buffer).unwrap();
        assert!(*buffer == expected, "wrong bytes {when}");
    }
}

/// Pages that stay until the test unmaps them or its process ends.
fn map(len: usize) -> &'static mut [u8] {
    // SAFETY: the kernel picks an unused address, and nothing else refers to it.
    unsafe { slice::from_raw_parts_mut(map_at(ptr::null_mut(), len, 0).cast(), len) }
}

/// # Safety
/// As for `mmap`.
unsafe fn map_at(start: *mut c_void, len: usize, flags: i32) -> *mut c_void {
    // SAFETY: the caller's word.
    let mapped = unsafe { libc::mmap(start, len, READ_WRITE, ANONYMOUS | flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped
}

/// The kernel's numbers for this process's memory regions of `len` bytes. It does not soon use a number again.
fn regions(len: usize) -> Vec<u64> {
    let listing = Command::new("rdma").args(["--json", "resource", "show", "mr"]).output().unwrap();
    let all: Vec<serde_json::Value> = serde_json::from_slice(&listing.stdout).unwrap();
    // The kernel names the thread that registered it.
    let is_ours = |region: &serde_json::Value| fs::exists(format!("/proc/self/task/{}", region["pid"])).unwrap();
    let is_wanted = |region: &&serde_json::Value| region["mrlen"] == len && is_ours(region);
    all.iter().filter(is_wanted).map(|region| region["mrn"].as_u64().unwrap()).collect()
}

/// Starts an echo, as an ordinary user with `ulimit -l KIB`.
fn start_limited(link: LinkKind, kib: u64) -> Echo {
    const NOBODY: u32 = 65534;
    setrlimit(Resource::Memlock, Rlimit { current: Some(kib << 10), maximum: Some(kib << 10) }).unwrap();
    // SAFETY: it touches no memory, and fails for a user who is ordinary already.
    unsafe { libc::setuid(NOBODY) };
    Echo::start(link)
}

fn a_thousand_sends_from_one_buffer_register_it_once(link: LinkKind) {
    let (endpoint, buffer) = (open(link), map(LEN));
    let remote = Remote::spawn(&endpoint, link, Role::Sink, LEN);
    endpoint.send(remote.peer, tags::DATA, buffer).unwrap();
    let first = regions(LEN);
    (1..1000).for_each(|_| endpoint.send(remote.peer, tags::DATA, buffer).unwrap());
    assert_eq!((first.len(), regions(LEN)), (1, first));
}

fn the_right_bytes_move_after_every_remapping(link: LinkKind) {
    const MOVE: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    type Remap = fn(*mut c_void) -> bool;
    // SAFETY: each is given pages that nothing refers to, and leaves others in their place.
    let remappings: [(&str, Remap); 6] = unsafe {
        [
            ("munmap", |at| libc::munmap(at, LEN) == 0 && map_at(at, LEN, libc::MAP_FIXED_NOREPLACE) == at),
            ("the munmap system call", |at| {
                libc::syscall(libc::SYS_munmap, at, LEN) == 0 && map_at(at, LEN, libc::MAP_FIXED_NOREPLACE) == at
            }),
            ("MAP_FIXED", |at| map_at(at, LEN, libc::MAP_FIXED) == at),
            ("mremap away", |at| {
                libc::mremap(at, LEN, LEN, MOVE, map(LEN).as_mut_ptr());
                map_at(at, LEN, libc::MAP_FIXED_NOREPLACE) == at
            }),
            ("mremap onto", |at| libc::mremap(map(LEN).as_mut_ptr().cast(), LEN, LEN, MOVE, at) == at),
            ("MADV_DONTNEED", |at| libc::madvise(at, LEN, libc::MADV_DONTNEED) == 0),
        ]
    };
    let (mut echo, buffer) = (Echo::start(link), map(LEN));
    echo.check(buffer, "at first");
    for (name, remap) in remappings {
        assert!(remap(buffer.as_mut_ptr().cast()), "{name} failed");
        echo.check(buffer, &format!("after {name}"));
    }
    assert_eq!(regions(LEN).len(), 1);
}

fn the_right_bytes_move_after_a_heap_trim(link: LinkKind) {
    let mut echo = Echo::start(link);
    // SAFETY: it only tunes the allocator.
    unsafe { libc::mallopt(libc::M_MMAP_MAX, 0) };
    let mut starts = BTreeMap::new();
    for _ in 0..6 {
        let mut buffer = vec![0; LONG];
        echo.check(&mut buffer, "after a trim");
        *starts.entry(buffer.as_ptr()).or_insert(0) += 1;
        drop(buffer);
        // SAFETY: the call has no preconditions.
        unsafe { libc::malloc_trim(0) };
    }
    assert!(starts.values().any(|&uses| uses > 1), "malloc never gave an address twice");
}

fn the_right_bytes_move_after_a_fork(link: LinkKind) {
    let (mut echo, buffer) = (Echo::start(link), map(LEN));
    echo.check(buffer, "at first");
    let before = regions(LEN);
    // SAFETY: the child makes only system calls, and ends by a signal.
    unsafe {
        let child = libc::fork();
        assert_ne!(child, -1);
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            loop {
                libc::pause();
            }
        }
        echo.check(buffer, "while a child shares the pages");
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, ptr::null_mut(), 0);
    }
    echo.check(buffer, "after the child's end");
    assert_eq!((before.len(), regions(LEN)), (1, before));
}

fn unmapped_memory_is_unpinned_while_the_program_computes(link: LinkKind) {
    let (mut echo, array) = (Echo::start(link), map(32 << 20));
    echo.check(&mut array[..LEN], "at first");
    assert_eq!(regions(LEN).len(), 1);
    // SAFETY: the array is not used again.
    assert_eq!(unsafe { libc::munmap(array.as_mut_ptr().cast(), array.len()) }, 0);
    while !regions(LEN).is_empty() {
        thread::yield_now();
    }
}

fn a_small_limit_evicts_and_then_retries(link: LinkKind) {
    let mut echo = start_limited(link, 1024);
    (0..8).for_each(|_| echo.check(map(LEN), "while entries are evicted"));
    assert!((3..=4).contains(&regions(LEN).len()), "the cache keeps up to half of the limit");
    // Too long to keep, and it fits beside the endpoint's own buffers only once the cache has made way.
    echo.check(map(4 * LEN + 4096), "after a retry");
    assert_eq!((regions(LEN), log::lines()), (vec![], vec![]));
}

fn a_limit_that_nothing_fits_is_one_message_and_copies(link: LinkKind) {
    let mut echo = start_limited(link, 64);
    (0..3).for_each(|_| echo.check(map(3 * LEN), "by copies"));
    let [said] = &log::lines()[..] else { panic!("{:?}", log::lines()) };
    assert!(["RLIMIT_MEMLOCK", "ulimit -l", " 64 KiB"].iter().all(|words| said.contains(words)), "{said}");
}

fn without_userfaultfd_transfers_are_right_and_nothing_stays_registered(link: LinkKind) {
    forbid(&[libc::SYS_userfaultfd]);
    probe_registration_cache().unwrap_err();
    let (mut echo, buffer) = (Echo::start(link), map(LEN));
    for _ in 0..3 {
        echo.check(buffer, "without the cache");
        // SAFETY: the buffer only turns to zeros.
        assert_eq!(unsafe { libc::madvise(buffer.as_mut_ptr().cast(), LEN, libc::MADV_DONTNEED) }, 0);
    }
    echo.check(buffer, "without the cache");
    assert_eq!((regions(LEN), log::lines()), (vec![], vec![]));
}
