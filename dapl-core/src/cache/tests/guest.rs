//! Living in somebody else's process: with its forks, signals, filters and memory hooks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, mem, panic};

use test_support::forbid;

use super::remapping::check_remappings;
use super::*;
use crate::cache::probe_registration_cache;
use crate::cache::watch::Uffd;

/// The `status` files of the threads that watch memory.
fn watchers() -> Vec<String> {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let statuses = threads.filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).ok());
    statuses.filter(|status| status.contains("hawser-memory")).collect()
}

fn descriptors() -> usize {
    // Probed one by one, since a process that has changed its user may not list them.
    // SAFETY: it only asks.
    (0..256).filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } != -1).count()
}

/// Collects the warnings of `run`, one a line.
fn warnings(run: impl FnOnce()) -> Vec<String> {
    let (reader, writer) = io::pipe().unwrap();
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(Arc::new(writer));
    tracing::subscriber::with_default(log.finish(), run);
    io::read_to_string(reader).unwrap().lines().map(str::to_owned).collect()
}

fn exit_status(child: libc::pid_t) -> c_int {
    let mut status = -1;
    // SAFETY: it writes one integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

#[test]
fn one_deaf_thread_serves_all_caches_and_nothing_outlasts_them() {
    alone(|| {
        let (open_before, pages) = (descriptors(), Pages::map(2));
        let mut caches = [cache().0, cache().0];
        caches.iter_mut().for_each(|cache| assert_eq!([(); 2].map(|()| transfer(cache, pages.all())), [1, 1]));
        pages.discard();
        caches.iter_mut().for_each(|cache| assert_eq!(transfer(cache, pages.all()), 2));

        let [status] = &watchers()[..] else { panic!("{:?}", watchers()) };
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        let blocked = u64::from_str_radix(blocked, 16).unwrap();
        let catchable = (1..32).chain(libc::SIGRTMIN()..=64).filter(|s| ![libc::SIGKILL, libc::SIGSTOP].contains(s));
        catchable.for_each(|signal| assert_ne!(blocked & 1 << (signal - 1), 0, "signal {signal}"));

        let [first, mut second] = caches;
        drop(first);
        check_remappings(&mut second);
        drop(second);
        assert_eq!(descriptors(), open_before);
        // The kernel lists a thread for a moment after it has been joined.
        while !watchers().is_empty() {
            thread::yield_now();
        }
        pages.unmap();
        check_remappings(&mut cache().0);
    });
}

#[test]
fn a_mapping_that_is_cached_in_part_can_still_be_resized() {
    alone(|| {
        let ((mut cache, _), pages) = (cache(), Pages::map(8));
        transfer(&mut cache, pages.at(2..4));
        // SAFETY: the tests hold no references into their pages.
        unsafe { rustix::mm::mremap(pages.start, pages.len, 2 * pages.len, rustix::mm::MremapFlags::MAYMOVE) }.unwrap();
    });
}

#[test]
fn a_forked_child_neither_uses_nor_ends_its_parents_registrations() {
    alone(|| {
        let open_before = descriptors();
        let ((mut inherited, counter), pages) = (cache(), Pages::map(2));
        let before = transfer(&mut inherited, pages.all());
        // SAFETY: the other threads hold no lock, and the child leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let checks = panic::AssertUnwindSafe(move || {
                // SAFETY: it touches no memory.
                unsafe { libc::alarm(60) };
                assert_eq!(descriptors(), open_before);
                assert!(inherited.acquire(pages.all()).is_none());
                let (mut own, _) = cache();
                drop(inherited);
                assert_eq!(counter.live(), [pages.all()]);
                pages.unmap();
                check_remappings(&mut own);
            });
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(panic::catch_unwind(checks).is_err().into()) };
        }
        assert_eq!(exit_status(child), 0);
        // The kernel gives the child copies of pinned pages, so the parent's entries stay good.
        assert_eq!(transfer(&mut inherited, pages.all()), before);
        check_remappings(&mut inherited);
    });
}

#[test]
fn a_child_that_keeps_the_descriptor_cannot_stall_its_parent() {
    alone(|| {
        let ((mut cache, _), pages) = (cache(), Pages::map(2));
        transfer(&mut cache, pages.all());
        // SAFETY: the child makes only system calls, and ends by a signal.
        unsafe {
            let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as libc::pid_t;
            assert_ne!(child, -1);
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                loop {
                    libc::pause();
                }
            }
            drop(cache);
            pages.unmap();
            libc::kill(child, libc::SIGKILL);
            assert_eq!(exit_status(child), libc::SIGKILL);
        }
    });
}

#[test]
fn without_userfaultfd_each_use_registers_and_the_probe_says_why() {
    alone(|| {
        probe_registration_cache().unwrap();
        forbid(&[libc::SYS_userfaultfd]);
        let reason = probe_registration_cache().unwrap_err().to_string();
        assert!(reason.contains("userfaultfd") && reason.contains("container"), "{reason}");
        let said = warnings(|| {
            let ((mut cache, counter), pages) = (cache(), Pages::map(2));
            assert_eq!([(); 3].map(|()| transfer(&mut cache, pages.all())), [1, 2, 3]);
            assert!(counter.live().is_empty(), "{:?}", counter.live());
        });
        assert_eq!(said, [""; 0]);
    });
}

#[test]
fn a_call_that_is_forbidden_later_ends_caching_and_stalls_nobody() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(2));
        transfer(&mut cache, pages.all());
        forbid(&[libc::SYS_ioctl]);
        (0..3).for_each(|_| pages.part(0..1).discard());
        let said = warnings(|| assert_eq!([(); 3].map(|()| transfer(&mut cache, pages.all())), [2, 3, 4]));
        assert_eq!((said.len(), counter.live()), (1, vec![]), "{said:?}");
    });
}

#[test]
fn memory_that_another_library_watches_is_left_to_it() {
    alone(|| {
        let (other, pages) = (Uffd::open().unwrap(), Pages::map(4).part(1..3));
        other.register(&pages.all()).unwrap();
        let (mut cache, _) = cache();
        assert_eq!([(); 2].map(|()| transfer(&mut cache, pages.all())), [1, 2]);
        drop(cache);
        let third = Uffd::open().unwrap();
        assert_eq!(third.register(&pages.all()), Err(rustix::io::Errno::BUSY));
    });
}

/// Counts the unmappings that the other library's hooks saw.
static HOOKED: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// `T` must be the type of a pointer to the symbol.
unsafe fn symbol<T>(library: &CStr, name: &CStr) -> T {
    // SAFETY: both names end in a zero, and the rest is the caller's promise.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        assert!(!handle.is_null(), "this test needs {library:?}, which `make test` installs");
        let address = libc::dlsym(handle, name.as_ptr());
        assert!(!address.is_null(), "{library:?} lacks {name:?}");
        mem::transmute_copy(&address)
    }
}

fn install_ucx_hooks() {
    const VM_UNMAPPED: c_int = 1 << 17;
    type Hook = extern "C" fn(c_int, *mut c_void, *mut c_void);
    extern "C" fn hook(_: c_int, _: *mut c_void, _: *mut c_void) {
        HOOKED.fetch_add(1, Relaxed);
    }
    // SAFETY: the types are those of ucm/api/ucm.h.
    unsafe {
        let _: *const c_void = symbol(c"libucs.so.0", c"ucs_status_string");
        let set: extern "C" fn(c_int, c_int, Hook, *mut c_void) -> i8 =
            symbol(c"libucm.so.0", c"ucm_set_event_handler");
        assert_eq!(set(VM_UNMAPPED, 0, hook, ptr::null_mut()), 0);
    }
}

fn install_open_mpi_hooks() {
    const OPAL: &CStr = c"libopen-pal.so";
    type Hook = extern "C" fn(*mut c_void, usize, *mut c_void, bool);
    extern "C" fn hook(_: *mut c_void, _: usize, _: *mut c_void, _: bool) {
        HOOKED.fetch_add(1, Relaxed);
    }
    // SAFETY: the types are those of Open MPI's headers, and the calls are the ones that its own cache makes.
    unsafe {
        let init: extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int = symbol(OPAL, c"opal_init");
        let open: extern "C" fn(*mut c_void, c_int) -> c_int = symbol(OPAL, c"mca_base_framework_open");
        let register: extern "C" fn(Hook, *mut c_void) -> c_int = symbol(OPAL, c"opal_mem_hooks_register_release");
        assert_eq!(init(ptr::null_mut(), ptr::null_mut()), 0);
        assert_eq!(open(symbol(OPAL, c"opal_memory_base_framework"), 0), 0);
        assert_eq!(register(hook, ptr::null_mut()), 0);
    }
}

fn check_beside(install_hooks: fn(), hooks_first: bool) {
    alone(|| {
        hooks_first.then(install_hooks);
        let ((mut cache, _), pages) = (cache(), Pages::map(2));
        transfer(&mut cache, pages.all());
        (!hooks_first).then(install_hooks);
        let seen = HOOKED.load(Relaxed);
        // SAFETY: the tests hold no references into their pages.
        assert_eq!(unsafe { libc::munmap(pages.start, pages.len) }, 0);
        assert!(HOOKED.load(Relaxed) > seen, "the hooks missed an unmapping");
        pages.map_again();
        assert_eq!(transfer(&mut cache, pages.all()), 2);
        check_remappings(&mut cache);
    });
}

#[test]
fn it_starts_after_the_hooks_of_ucx() {
    check_beside(install_ucx_hooks, true);
}

#[test]
fn the_hooks_of_ucx_start_after_it() {
    check_beside(install_ucx_hooks, false);
}

#[test]
fn it_starts_after_the_hooks_of_open_mpi() {
    check_beside(install_open_mpi_hooks, true);
}

#[test]
fn the_hooks_of_open_mpi_start_after_it() {
    check_beside(install_open_mpi_hooks, false);
}
