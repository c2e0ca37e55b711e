//! Many processes that each run the current test again, as one of its ranks.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Stdio};
use std::time::Duration;
use std::{env, mem, ptr, thread};

use hawser_transport::{Address, Endpoint, Peer};
use rustix::process::{Pid, Signal, kill_process};

/// Holds a rank's number, its job's size and its seed.
const RANK: &str = "TRANSPORT_TEST_RANK";

pub struct Job(Vec<(Child, UnixStream)>);

pub struct Rank {
    pub number: usize,
    pub size: usize,
    pub seed: u64,
    control: UnixStream,
}

/// In a rank's process, runs `main` and exits. A test calls this before it starts a job.
pub fn define(main: impl FnOnce(&mut Rank)) {
    let Ok(order) = env::var(RANK) else { return };
    let [number, size, seed] = order.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<usize>>()[..] else {
        panic!("bad order `{order}`")
    };
    let control = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
    main(&mut Rank { number, size, seed: seed as u64, control });
    process::exit(0);
}

pub(super) fn is_a_rank() -> bool {
    env::var_os(RANK).is_some()
}

impl Job {
    /// Starts `size` ranks, each behind `wrapper` if that is a command.
    pub fn start(size: usize, seed: u64, wrapper: &[&str]) -> Self {
        let start = |number| {
            let (control, theirs) = UnixStream::pair().unwrap();
            let mut command = test_support::rerun_this_test_under(wrapper);
            command.env(RANK, format!("{number} {size} {seed}")).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            (command.spawn().unwrap(), control)
        };
        Self((0..size).map(start).collect())
    }

    /// Serves one [`Rank::meet`], and returns what the ranks brought. A dead one brings nothing.
    pub fn meet(&mut self, own: &[Address]) -> Vec<Address> {
        let theirs: Vec<_> = self.0.iter_mut().flat_map(|(_, control)| hear(control).unwrap_or_default()).collect();
        let all = [&theirs, own].concat();
        self.0.iter_mut().for_each(|(_, control)| _ = tell(control, &all));
        theirs
    }

    /// Runs `meanwhile` with a rank stopped.
    pub fn while_stopped<T>(&self, rank: usize, meanwhile: impl FnOnce() -> T) -> T {
        let pid = Pid::from_child(&self.0[rank].0);
        test_support::stop(&self.0[rank].0);
        let result = meanwhile();
        kill_process(pid, Signal::CONT).unwrap();
        result
    }

    /// Returns the ranks that were killed. All others must have succeeded.
    pub fn wait(mut self) -> Vec<usize> {
        let ranks = 0..self.0.len();
        let was_killed = |&rank: &usize| {
            let status = self.0[rank].0.wait().unwrap();
            assert!(status.success() || status.signal() == Some(libc::SIGKILL), "rank {rank}: {status}");
            !status.success()
        };
        ranks.filter(was_killed).collect()
    }
}

impl Rank {
    /// Waits for all living ranks to call it. Returns all that they bring, in rank order, and then the test's own.
    pub fn meet(&mut self, own: &[Address]) -> Vec<Address> {
        tell(&mut self.control, own).unwrap();
        hear(&mut self.control).unwrap()
    }

    /// Meets the others, and inserts their addresses.
    pub fn join(&mut self, endpoint: &Endpoint) -> Vec<Peer> {
        self.meet(&[endpoint.address().clone()]).iter().map(|address| endpoint.insert(address).unwrap()).collect()
    }
}

fn tell(control: &mut UnixStream, addresses: &[Address]) -> io::Result<()> {
    let bytes = addresses.len().to_ne_bytes().into_iter().chain(addresses.iter().flat_map(Address::to_bytes));
    control.write_all(&bytes.collect::<Vec<_>>())
}

fn hear(control: &mut UnixStream) -> io::Result<Vec<Address>> {
    let mut count = 0usize.to_ne_bytes();
    control.read_exact(&mut count)?;
    let mut bytes = vec![0; usize::from_ne_bytes(count) * Address::LEN];
    control.read_exact(&mut bytes)?;
    Ok(bytes.chunks(Address::LEN).map(|bytes| Address::from_bytes(bytes).unwrap()).collect())
}

/// A time of up to `longest`, as likely to be of one order of magnitude as of another.
pub fn random_delay(random: &mut fastrand::Rng, longest: Duration) -> Duration {
    longest.div_f64(1000f64.powf(random.f64()))
}

/// Has the kernel kill this process after `delay`, wherever it then is.
pub fn die_after(delay: Duration) {
    // SAFETY: the structures are plain data, and outlive the calls.
    unsafe {
        let (mut event, mut time): (libc::sigevent, libc::itimerspec) = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        (time.it_value.tv_sec, time.it_value.tv_nsec) = (delay.as_secs() as _, delay.subsec_nanos().max(1) as _);
        let mut timer = mem::zeroed();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &time, ptr::null_mut()), 0);
    }
}

pub fn await_death() -> ! {
    loop {
        thread::park();
    }
}
