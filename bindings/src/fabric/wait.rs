//! Waiting on a queue or a counter: inside a call, or on a descriptor in the application's own `epoll`.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use hawser_transport::raw::WakeupFd;

use super::error::{Errno, Result, boundary, require};
use super::handle::Handle;
use super::objects::Objects;
use super::sys::*;
use super::table::pointer;
use super::{counter, cq, eq};

/// A wait object. It gets its descriptor when the application first asks for that.
pub struct WaitObject {
    object: fi_wait_obj,
    bell: Option<WakeupFd>,
    /// Whether the bell is silent, and is to ring for the next entry.
    is_armed: bool,
}

impl WaitObject {
    pub fn new(object: fi_wait_obj) -> Result<Self> {
        require(matches!(object, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD), FI_ENOSYS)?;
        Ok(Self { object: if object == FI_WAIT_UNSPEC { FI_WAIT_FD } else { object }, bell: None, is_armed: false })
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// Called for every new entry or count. Only the first since `fi_trywait` costs a system call.
    #[inline(always)]
    pub fn notify(&mut self) {
        if self.is_armed {
            self.ring();
        }
    }

    #[cold]
    fn ring(&mut self) {
        self.is_armed = false;
        self.bell.iter().for_each(WakeupFd::signal);
    }

    /// `fi_trywait`.
    pub fn set(&mut self, is_ready: bool) -> Result {
        require(self.object == FI_WAIT_FD, FI_EINVAL)?;
        require(!is_ready, FI_EAGAIN)?;
        if let Some(bell) = self.bell.as_ref().filter(|_| !self.is_armed) {
            bell.clear();
            self.is_armed = true;
        }
        Ok(())
    }

    /// `fi_control` on the queue or counter that owns it.
    ///
    /// # Safety
    ///
    /// `out` is null or what `command` takes.
    pub unsafe fn control(&mut self, command: c_int, out: *mut c_void, is_ready: bool) -> Result {
        require(matches!(command as u32, FI_GETWAIT | FI_GETWAITOBJ), FI_ENOSYS)?;
        require(!out.is_null(), FI_EINVAL)?;
        if command as u32 == FI_GETWAITOBJ {
            // SAFETY: `FI_GETWAITOBJ` takes an `fi_wait_obj` to fill, and `out` is not null.
            unsafe { out.cast::<fi_wait_obj>().write(self.object) };
            return Ok(());
        }
        require(self.object == FI_WAIT_FD, FI_ENODATA)?;
        let bell = match &self.bell {
            Some(bell) => bell,
            None => {
                let bell = WakeupFd::new().map_err(|error| {
                    tracing::warn!("no wait descriptor: {error}");
                    Errno(FI_EMFILE)
                })?;
                self.is_armed = true;
                self.bell.insert(bell)
            }
        };
        // SAFETY: `FI_GETWAIT` takes an `int` to fill for `FI_WAIT_FD`, and `out` is not null.
        unsafe { out.cast::<c_int>().write(bell.as_fd().as_raw_fd()) };
        if is_ready {
            self.notify();
        }
        Ok(())
    }
}

/// The end of a timeout in milliseconds; a negative one has none.
pub fn deadline(timeout: c_int) -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(timeout.try_into().ok()?))
}

pub unsafe extern "C" fn trywait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: `fi_trywait` takes `count` open objects. An object's table proves its type.
    boundary(|| unsafe {
        require(count == 0 || (count > 0 && !objects.is_null()), FI_EINVAL)?;
        (0..count as usize).map(|i| objects.add(i).read()).try_for_each(|object| {
            let table = object.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
            if table == pointer(&cq::FID) {
                try_wait(object.cast::<fid_cq>(), |objects, key| objects.queues[key].try_wait())
            } else if table == pointer(&counter::FID) {
                try_wait(object.cast::<fid_cntr>(), |objects, key| objects.counters[key].try_wait())
            } else {
                eq::events_of(object)?.try_wait()
            }
        })
    })
}

/// The caller is about to sleep, so the domain's helper thread takes over without its usual wait.
///
/// # Safety
///
/// `object` is open.
unsafe fn try_wait<F>(object: *mut F, set: impl FnOnce(&mut Objects, usize) -> Result) -> Result {
    // SAFETY: `object` is open, as this function requires.
    let code: c_int = unsafe { Handle::from_c(object) }.enter(|Handle { domain, key, .. }| {
        domain.with(|access| set(access.sink(), *key).map(|()| access.hand_over()))
    });
    require(code == 0, code.unsigned_abs())
}
