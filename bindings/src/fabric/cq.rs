//! Completion queues. They grow as needed, and failures keep their place among the other entries.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};

use super::error::{Errno, Result, require};
use super::handle::{self, enter, enter_quickly, header};
use super::info::MAX_ERROR_TEXT;
use super::output::write_text;
use super::sys::*;
use super::table::{pointer, table};
use super::wait;

/// Marks an entry that has a [`Failure`]. Bits from 60 up belong to providers.
const FAILED: u64 = 1 << 60;
const FIRST_CAPACITY: usize = 128;

/// An `fi_cq_tagged_entry`. Every other format is a prefix of it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
}

const _: () = assert!(size_of::<Entry>() == size_of::<fi_cq_tagged_entry>());

/// Why an operation failed. The routine outcomes carry no text: every probe that misses is one.
pub enum Failure {
    NoMessage,
    Canceled,
    Truncated { excess: usize },
    Explained(Errno, String),
}

pub struct Queue {
    /// Those before `taken` have been read.
    entries: Vec<Entry>,
    taken: usize,
    /// One for each entry marked [`FAILED`].
    failures: VecDeque<Failure>,
    /// Calls of `fi_cq_signal`, and how many of them had come when a reader last woke for one.
    signals: u64,
    signals_taken: u64,
    /// The text of the failure read last, for a reader that brings no buffer.
    text: Box<[c_char; MAX_ERROR_TEXT]>,
}

impl Queue {
    fn new() -> Self {
        let text = Box::new([0; MAX_ERROR_TEXT]);
        Self { entries: Vec::new(), taken: 0, failures: VecDeque::new(), signals: 0, signals_taken: 0, text }
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        if self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        let len = self.entries.len();
        // SAFETY: there is room, and the entry is written before it is counted. `push` would copy it twice.
        unsafe {
            self.entries.as_mut_ptr().add(len).write(entry);
            self.entries.set_len(len + 1);
        }
    }

    #[cold]
    fn make_room(&mut self) {
        self.entries.drain(..std::mem::take(&mut self.taken));
        self.entries.reserve(self.entries.len().max(FIRST_CAPACITY));
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.push(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// Moves up to `count` entries to `out`, stopping at a failure. `None` if the queue is empty.
    ///
    /// # Safety
    ///
    /// `out` has room for `count` entries, and `F` is one of libfabric's entry formats.
    #[inline(always)]
    unsafe fn take<F: Copy>(&mut self, out: *mut F, count: usize) -> Option<Result<usize>> {
        if self.entries.get(self.taken)?.flags & FAILED != 0 {
            return Some(Err(Errno(FI_EAVAIL)));
        }
        let mut taken = 0;
        while taken < count
            && let Some(entry) = self.entries.get(self.taken + taken)
            && entry.flags & FAILED == 0
        {
            // SAFETY: as the caller promises; each format is a prefix of `Entry`.
            unsafe { out.add(taken).write(std::ptr::from_ref(entry).cast::<F>().read()) };

            taken += 1;
        }
        self.taken += taken;
        Some(Ok(taken))
    }

    fn take_failure(&mut self) -> Option<(Entry, Failure)> {
        let entry = *self.entries.get(self.taken).filter(|entry| entry.flags & FAILED != 0)?;
        self.taken += 1;
        Some((Entry { flags: entry.flags & !FAILED, ..entry }, self.failures.pop_front()?))
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

const fn ops<F: Copy>() -> fi_ops_cq {
    table!(fi_ops_cq {
        read: read::<F>,
        readfrom: readfrom::<F>,
        readerr: readerr,
        sread: sread::<F>,
        sreadfrom: sreadfrom::<F>,
        signal: signal,
        strerror: strerror,
    })
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(attr.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
            wait::check_object(attr.wait_obj)?;
            let ops = match attr.format {
                FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { ops::<fi_cq_entry>() },
                FI_CQ_FORMAT_MSG => &const { ops::<fi_cq_msg_entry>() },
                FI_CQ_FORMAT_DATA => &const { ops::<fi_cq_data_entry>() },
                FI_CQ_FORMAT_TAGGED => &const { ops::<fi_cq_tagged_entry>() },
                _ => return Err(Errno(FI_EINVAL)),
            };
            let key = domain.with(|access| access.sink().queues.insert(Queue::new()));
            Ok((fid_cq { fid: header(FI_CLASS_CQ, &FID, context), ops: pointer(ops) }, key))
        })
    }
}

unsafe extern "C" fn close(cq: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::close::<fid_cq>(cq, |cq| {
            cq.domain.with(|access| {
                require(!access.sink().any_side(|side| side.queue == Some(cq.key as u32)), FI_EBUSY)?;
                access.sink().queues.remove(cq.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn read<F: Copy>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: by the caller's contract `out` has room for `count` entries of the queue's format.
    unsafe {
        enter_quickly(
            cq,
            #[inline(always)]
            move |cq| {
                // Reading no entries is how an application asks for progress, whatever the queue holds.
                if count == 0 {
                    cq.domain.progress();
                }
                let taken = cq.domain.poll(
                    #[inline(always)]
                    move |access| access.sink().queues[cq.key].take(out.cast::<F>(), count),
                );
                taken.unwrap_or(Err(Errno(FI_EAGAIN)))
            },
        )
    }
}

/// A threshold in `_condition` is only a hint, so the first entry ends the wait.
unsafe extern "C" fn sread<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: by the caller's contract `out` has room for `count` entries of the queue's format.
    unsafe {
        enter(cq, |cq| {
            // A signal wakes every reader that is waiting, or else the next one.
            let mut signals_before = None;
            let taken = cq.domain.wait(wait::deadline(timeout), |access| {
                let queue = &mut access.sink().queues[cq.key];
                let is_signaled = *signals_before.get_or_insert(queue.signals_taken) != queue.signals;
                queue.take(out.cast::<F>(), count).or_else(|| {
                    queue.signals_taken = queue.signals;
                    is_signaled.then_some(Err(Errno(FI_EAGAIN)))
                })
            });
            taken.unwrap_or(Err(Errno(FI_EAGAIN)))
        })
    }
}

unsafe extern "C" fn readfrom<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { without_sources(read::<F>(cq, out, count), sources) }
}

unsafe extern "C" fn sreadfrom<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { without_sources(sread::<F>(cq, out, count, condition, timeout), sources) }
}

/// Marks the sources of the entries `taken` as unknown, as a provider without `FI_SOURCE` must.
///
/// # Safety
///
/// `sources` is null or has room for that many.
unsafe fn without_sources(taken: isize, sources: *mut fi_addr_t) -> isize {
    if !sources.is_null() {
        // SAFETY: as the caller promises.
        (0..taken).for_each(|i| unsafe { sources.offset(i).write(FI_ADDR_NOTAVAIL) });
    }
    taken
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: by the caller's contract `out` is writable, and so are the `err_data_size` bytes at its `err_data`. It is
    // written field by field, because its size depends on the headers that the application was built with.
    unsafe {
        enter(cq, |cq| {
            require(!out.is_null(), FI_EINVAL)?;
            let taken = cq.domain.poll(|access| {
                let has_size = access.sink().api_version >= version(1, 5);
                let queue = &mut access.sink().queues[cq.key];
                let (entry, failure) = queue.take_failure()?;
                let (errno, excess, text) = match &failure {
                    Failure::NoMessage => (FI_ENOMSG, 0, None),
                    Failure::Canceled => (FI_ECANCELED, 0, None),
                    Failure::Truncated { excess } => (FI_ETRUNC, *excess, None),
                    Failure::Explained(Errno(errno), text) => (*errno, 0, Some(text)),
                };
                out.cast::<Entry>().write(entry);
                (*out).olen = excess;
                (*out).err = errno as c_int;
                (*out).prov_errno = errno as c_int;
                // Open MPI reuses its entry, and so passes the queue's own buffer back in.
                let own = queue.text.as_mut_ptr();
                let mut room = if has_size { (*out).err_data_size } else { 0 };
                if room == 0 || (*out).err_data == own.cast() {
                    (*out).err_data = if text.is_some() { own.cast() } else { std::ptr::null_mut() };
                    room = MAX_ERROR_TEXT;
                }
                let size = text.map_or(0, |text| write_text(text.as_bytes(), (*out).err_data.cast(), room));
                if has_size {
                    (*out).err_data_size = size;
                }
                Some(1_usize)
            });
            taken.ok_or(Errno(FI_EAGAIN))
        })
    }
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        enter(cq, |cq| {
            cq.domain.with(|access| {
                access.sink().queues[cq.key].signals += 1;
                access.notify();
            });
            Ok(())
        })
    }
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    prov_errno: c_int,
    err_data: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    let text = match prov_errno as u32 {
        FI_ENOMSG => c"no message matches",
        FI_ECANCELED => c"the receive was canceled",
        FI_ETRUNC => c"the message is longer than the receive buffer",
        _ if err_data.is_null() => c"the operation failed; the entry's err_data says why",
        // SAFETY: by the caller's contract this is what `readerr` gave, which for other errors is terminated text.
        _ => unsafe { CStr::from_ptr(err_data.cast()) },
    };
    // SAFETY: by the caller's contract `out` is null or has `room` bytes.
    match unsafe { write_text(text.to_bytes(), out, room) } {
        0 => text.as_ptr(),
        _ => out,
    }
}
