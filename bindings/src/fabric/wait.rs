//! Waiting on a queue or a counter: inside a call, or on a descriptor in the application's own `epoll`.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use hawser_transport::raw::WakeupFd;

use super::error::{Errno, Result, boundary, require};
use super::handle::{Handle, enter};
use super::objects::Objects;
use super::sys::*;
use super::table::pointer;
use super::{counter, cq, eq};

/// A wait object. It gets its descriptor when the application first asks for that.
pub struct Alarm {
    object: fi_wait_obj,
    bell: Option<WakeupFd>,
    /// Whether the bell is silent, and is to ring for the next news.
    is_set: bool,
}

impl Alarm {
    pub fn new(object: fi_wait_obj) -> Result<Self> {
        require(matches!(object, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD), FI_ENOSYS)?;
        Ok(Self { object: if object == FI_WAIT_UNSPEC { FI_WAIT_FD } else { object }, bell: None, is_set: false })
    }

    pub fn is_set(&self) -> bool {
        self.is_set
    }

    /// Follows any news. Only the first since `fi_trywait` costs a system call.
    #[inline(always)]
    pub fn trip(&mut self) {
        if self.is_set {
            self.ring();
        }
    }

    #[cold]
    fn ring(&mut self) {
        self.is_set = false;
        self.bell.iter().for_each(WakeupFd::signal);
    }

    /// `fi_trywait`.
    pub fn set(&mut self, has_news: bool) -> Result {
        require(self.object == FI_WAIT_FD, FI_EINVAL)?;
        require(!has_news, FI_EAGAIN)?;
        if let Some(bell) = self.bell.as_ref().filter(|_| !self.is_set) {
            bell.clear();
            self.is_set = true;
        }
        Ok(())
    }

    /// `fi_control` on the alarm's owner.
    ///
    /// # Safety
    ///
    /// `out` is null or what `command` takes.
    pub unsafe fn control(&mut self, command: c_int, out: *mut c_void, has_news: bool) -> Result {
        require(matches!(command as u32, FI_GETWAIT | FI_GETWAITOBJ), FI_ENOSYS)?;
        require(!out.is_null(), FI_EINVAL)?;
        if command as u32 == FI_GETWAITOBJ {
            // SAFETY: as the caller promises.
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
                self.is_set = true;
                self.bell.insert(bell)
            }
        };
        // SAFETY: as the caller promises.
        unsafe { out.cast::<c_int>().write(bell.as_fd().as_raw_fd()) };
        if has_news {
            self.trip();
        }
        Ok(())
    }
}

/// The end of a timeout in milliseconds; a negative one has none.
pub fn deadline(timeout: c_int) -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(timeout.try_into().ok()?))
}

pub unsafe extern "C" fn trywait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: by the caller's contract there are `count` open objects; a table proves its object's type.
    boundary(|| unsafe {
        require(count == 0 || (count > 0 && !objects.is_null()), FI_EINVAL)?;
        (0..count as usize).map(|i| objects.add(i).read()).try_for_each(|object| {
            let table = object.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
            if table == pointer(&cq::FID) {
                set_alarm(object.cast::<fid_cq>(), |objects, key| objects.queues[key].set_alarm())
            } else if table == pointer(&counter::FID) {
                set_alarm(object.cast::<fid_cntr>(), |objects, key| objects.counters[key].set_alarm())
            } else {
                eq::events_of(object)?.set_alarm()
            }
        })
    })
}

/// The caller is about to sleep, so the domain's helper thread takes over without its usual wait.
///
/// # Safety
///
/// `object` is open.
unsafe fn set_alarm<F>(object: *mut F, set: impl FnOnce(&mut Objects, usize) -> Result) -> Result {
    // SAFETY: as the caller promises.
    let code: c_int = unsafe {
        enter(object, |Handle { domain, key, .. }| {
            domain.with(|access| set(access.sink(), *key).map(|()| access.hand_over()))
        })
    };
    require(code == 0, code.unsigned_abs())
}
