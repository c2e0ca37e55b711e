//! The thread that copies the kernel's events into the journal, and its life with the caches that share it.
//!
//! A thread that unmaps watched memory sleeps until its event is read, and may hold any lock meanwhile, `malloc`'s
//! too. So while memory is watched this thread takes no lock, and neither allocates nor frees.

use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, ptr};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::journal::Journal;
use super::maps::Maps;
use super::uffd::{Probe, Uffd};
use crate::os::fork::{CloseOnFork, Generation};
use crate::os::thread::spawn_without_signals;
use crate::types::Error;

/// `unmap_eventfd` fires once this many bytes have lost their pages, or this long after the first of them did.
const SIGNAL_BYTES: usize = 16 << 20;
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Watcher {
    pub uffd: Uffd,
    pub maps: Maps,
    pub journal: Journal,
    /// The bytes that all caches keep pinned.
    pub kept: AtomicUsize,
    /// Never read, so that every cache's edge-triggered poll sees every signal.
    pub unmap_eventfd: CloseOnFork<OwnedFd>,
    started: Barrier,
    stop: CloseOnFork<OwnedFd>,
}

/// Keeps the process's watcher running.
pub(super) struct WatcherRef {
    watcher: Arc<Watcher>,
    process: &'static PerProcess,
}

/// A forked child makes its own: it does not inherit the thread, and may inherit the lock held.
struct PerProcess {
    born: Generation,
    /// Held while a watcher starts or stops, so that there are never two.
    running: Mutex<Option<Running>>,
}

struct Running {
    watcher: Arc<Watcher>,
    thread: Option<JoinHandle<()>>,
    references: usize,
}

impl Watcher {
    fn open() -> Result<Self, Error> {
        let open_eventfd =
            || CloseOnFork::open(|| eventfd(0, EventfdFlags::CLOEXEC)).map_err(Error::system("create an eventfd"));
        Ok(Self {
            uffd: Uffd::open().map_err(Error::system("watch memory with userfaultfd"))?,
            maps: Maps::open().map_err(Error::system("open /proc/self/maps"))?,
            journal: Journal::new(),
            kept: AtomicUsize::new(0),
            unmap_eventfd: open_eventfd()?,
            started: Barrier::new(2),
            stop: open_eventfd()?,
        })
    }

    fn run(&self) {
        self.started.wait();
        let mut unsignalled = 0;
        let mut signal_at: Option<Instant> = None;
        while let Some(has_event) = self.await_event(signal_at) {
            if has_event {
                let Some(len) = self.record_event() else { break };
                unsignalled += len;
            }
            let now = Instant::now();
            if unsignalled >= SIGNAL_BYTES || now >= *signal_at.get_or_insert(now + SIGNAL_DELAY) {
                signal(&self.unmap_eventfd);
                unsignalled = 0;
                signal_at = None;
            }
        }
        // This thread frees memory as it ends, and would wait for itself to read the event. Closing the userfaultfd
        // prevents that, and tells the caches to stop.
        self.uffd.replace_with(self.stop.as_fd());
    }

    /// False at the deadline, and `None` when it is time to stop.
    fn await_event(&self, deadline: Option<Instant>) -> Option<bool> {
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = time_left.and_then(|time| Timespec::try_from(time).ok());
        let mut files = [PollFd::new(&self.uffd, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut files, timeout.as_ref())).ok()?;
        let [events, stop] = files.map(|file| file.revents());
        (stop.is_empty() && PollFlags::IN.contains(events)).then_some(!events.is_empty())
    }

    /// Returns how many bytes it concerns, or `None` if changes can no longer be followed.
    fn record_event(&self) -> Option<usize> {
        // Every cache hit relies on this being true while an event is pending. No manual promises that, so check it.
        let was_announced = self.uffd.probe(&(0..0)) == Ok(Probe::Changing);
        let mut len = None;
        self.journal.record(|| {
            let gone = self.uffd.read().ok().filter(|_| was_announced);
            len = gone.as_ref().map(Range::len);
            gone.unwrap_or(0..usize::MAX)
        });
        len
    }

    /// Watches and unmaps a page, and checks what the kernel says of that.
    fn self_test(&self) -> io::Result<()> {
        let len = rustix::param::page_size();
        let mut cursor = self.journal.end();
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) }?;
        let page = start.addr()..start.addr() + len;
        let before = self.uffd.probe(&page);
        let registered = self.uffd.register(&page);
        let is_told_apart = before == Ok(Probe::Otherwise) && self.uffd.probe(&page) == Ok(Probe::Watched);
        // SAFETY: nothing else knows of the page.
        unsafe { munmap(start, len) }?;
        let mut is_reported = false;
        self.journal.await_entry();
        self.journal.replay(&mut cursor, |gone| is_reported |= gone == page);
        match registered {
            Ok(()) if !is_told_apart => Err(io::Error::other("this kernel does not tell which memory is watched")),
            Ok(()) if is_reported => Ok(()),
            Ok(()) => Err(io::Error::other("this kernel does not report unmapping in time")),
            Err(Errno::INVAL) => Err(io::Error::other("this kernel lacks its write-protect mode")),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Closing would do this too, but a child forked without the C library's handlers keeps the descriptor open.
    fn unwatch_all(&self) {
        for mapping in self.maps.all_private_anonymous() {
            // Registering fails on what another library watches, and neither call matters for what has gone.
            let _ = self.uffd.register(&mapping).and_then(|()| self.uffd.unregister(&mapping));
        }
    }
}

fn signal(eventfd: &CloseOnFork<OwnedFd>) -> bool {
    rustix::io::write(eventfd, &1u64.to_ne_bytes()).is_ok()
}

impl Running {
    fn start() -> Result<Self, Error> {
        let watcher = Arc::new(Watcher::open()?);
        let for_thread = Arc::clone(&watcher);
        let thread = Some(spawn_without_signals("hawser-memory", move || for_thread.run())?);
        // A thread allocates as it starts.
        watcher.started.wait();
        let running = Self { watcher, thread, references: 0 };
        running.watcher.self_test().map_err(Error::system("watch memory with userfaultfd"))?;
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.watcher.unwatch_all();
        let is_told = signal(&self.watcher.stop);
        if let Some(thread) = self.thread.take().filter(|_| is_told) {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

impl PerProcess {
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<PerProcess> = AtomicPtr::new(ptr::null_mut());
        loop {
            let seen = CURRENT.load(Acquire);
            // SAFETY: what is stored there is never freed.
            if let Some(process) = unsafe { seen.as_ref() }.filter(|process| !process.born.is_inherited()) {
                return process;
            }
            let fresh = Box::into_raw(Box::new(Self { born: Generation::current(), running: Mutex::new(None) }));
            if CURRENT.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it came from a box, and was not stored.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl WatcherRef {
    pub fn acquire() -> Result<Self, Error> {
        let process = PerProcess::current();
        let mut slot = process.lock();
        let running = match &mut *slot {
            Some(running) => running,
            none => none.insert(Running::start()?),
        };
        running.references += 1;
        Ok(Self { watcher: Arc::clone(&running.watcher), process })
    }
}

impl Deref for WatcherRef {
    type Target = Watcher;

    #[inline]
    fn deref(&self) -> &Watcher {
        &self.watcher
    }
}

impl Drop for WatcherRef {
    fn drop(&mut self) {
        if !self.process.born.is_inherited() {
            let mut slot = self.process.lock();
            slot.take_if(|running| {
                running.references -= 1;
                running.references == 0
            });
        }
    }
}
