//! Handles, and the checks that a consumer's handle names a live object of the right type.
//!
//! libdat2 reads the first word of any handle to find its provider, so a handle points to a *slot* that is never freed.
//! All slots lie in one array, so a pointer outside that array is no handle.

use std::any::Any;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex};

use super::error::{Failure, Out, Result, boundary, require};
use super::ia::DatIa;
use super::sys::*;
use super::{Shareable, lock};

const INDEX_BITS: u32 = 20;
pub const MAX_OBJECTS: usize = 1 << INDEX_BITS;
/// A freed slot is reused only after this many more are freed, so a stale handle seldom names a new object.
const QUARANTINE: usize = 4096;

/// What a handle of one type names.
pub trait ObjectType: Send + Sync + 'static {
    const TYPE: DAT_HANDLE_TYPE;
    const INVALID: DAT_RETURN_SUBTYPE;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_NO_SUBTYPE;
}

/// A slot's index, and above it a count of the slot's uses. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u32);

pub struct Object<T> {
    /// Declared first, so that it is dropped before its IA.
    body: T,
    pub handle: Handle,
    pub ia: Arc<DatIa>,
    users: AtomicUsize,
}

/// One object's use of another, which meanwhile cannot be freed.
pub struct Use<T>(Arc<Object<T>>);

#[repr(C)]
struct Slot {
    provider: AtomicPtr<DAT_PROVIDER>,
    context: AtomicU64,
    entry: Mutex<Option<SlotEntry>>,
}

struct SlotEntry {
    handle: Handle,
    kind: DAT_HANDLE_TYPE,
    ia: Arc<DatIa>,
    object: Arc<dyn Any + Send + Sync>,
}

struct Slots {
    /// Room for them all, of which only the pages in use are ever touched.
    start: Shareable<*mut Slot>,
    /// How many are initialised.
    len: AtomicUsize,
    /// The last handles of those that are free, oldest first.
    free: Mutex<VecDeque<Handle>>,
}

static SLOTS: LazyLock<Slots> = LazyLock::new(|| {
    let room: &mut [MaybeUninit<Slot>] = Box::leak(Box::new_uninit_slice(MAX_OBJECTS));
    Slots { start: Shareable(room.as_mut_ptr().cast()), len: AtomicUsize::new(0), free: Mutex::default() }
});

impl Slots {
    #[inline]
    fn get(&self, index: usize) -> Option<&Slot> {
        // SAFETY: slots below `len` are initialised, and are never freed.
        (index < self.len.load(Acquire)).then(|| unsafe { &*self.start.0.add(index) })
    }

    #[inline]
    fn at(&self, raw: DAT_HANDLE) -> Option<&Slot> {
        let offset = raw.addr().wrapping_sub(self.start.0.addr());
        self.get(offset / size_of::<Slot>()).filter(|_| offset.is_multiple_of(size_of::<Slot>()))
    }

    fn claim(&self) -> Option<Handle> {
        let mut free = lock(&self.free);
        let len = self.len.load(Relaxed);
        if free.len() > QUARANTINE || len == MAX_OBJECTS {
            return free.pop_front().map(Handle::next_use);
        }
        let slot = Slot { provider: AtomicPtr::default(), context: AtomicU64::new(0), entry: Mutex::new(None) };
        // SAFETY: it is within the room, nobody reads it before `len` covers it, and the lock keeps other writers away.
        unsafe { self.start.0.add(len).write(slot) };
        self.len.store(len + 1, Release);
        Some(Handle(len as u32).next_use())
    }
}

impl Handle {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize % MAX_OBJECTS
    }

    fn next_use(self) -> Self {
        Self(self.0.checked_add(1 << INDEX_BITS).unwrap_or(1 << INDEX_BITS | self.index() as u32))
    }

    /// As the consumer knows it, whether or not it still names anything.
    #[inline]
    pub fn raw(self) -> DAT_HANDLE {
        SLOTS.start.0.wrapping_add(self.index()).cast()
    }

    /// Its object, unless that is freed or of another type.
    #[inline(always)]
    pub fn object<T: ObjectType>(self) -> Option<Arc<Object<T>>> {
        SLOTS.get(self.index())?.object().filter(|object| object.handle == self)
    }

    /// Makes the handle invalid, even if its object is in use. The object is dropped with its last reference.
    pub fn revoke(self) {
        let entry = SLOTS.get(self.index()).and_then(|slot| lock(&slot.entry).take_if(|entry| entry.handle == self));
        if let Some(entry) = entry {
            entry.ia.remove_member(self, entry.kind);
            lock(&SLOTS.free).push_back(self);
        }
    }
}

impl Slot {
    #[inline(always)]
    fn object<T: ObjectType>(&self) -> Option<Arc<Object<T>>> {
        let object = Arc::clone(&lock(&self.entry).as_ref()?.object);
        object.downcast().ok()
    }
}

/// Creates an object on `ia`. `make` gets the new handle, and gives the body.
pub fn create<T: ObjectType>(ia: &Arc<DatIa>, make: impl FnOnce(Handle) -> Result<T>) -> Result<Arc<Object<T>>> {
    let full = Failure(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
    let handle = SLOTS.claim().ok_or(full)?;
    let slot = SLOTS.get(handle.index()).ok_or(full)?;
    let body = make(handle).inspect_err(|_| lock(&SLOTS.free).push_back(handle))?;
    let object = Arc::new(Object { body, handle, ia: Arc::clone(ia), users: AtomicUsize::new(0) });
    slot.provider.store(ia.line.table(), Relaxed);
    slot.context.store(0, Relaxed);
    *lock(&slot.entry) = Some(SlotEntry { handle, kind: T::TYPE, ia: Arc::clone(ia), object: object.clone() });
    ia.add_member(handle, T::TYPE);
    Ok(object)
}

/// The object that a consumer's handle names.
#[inline(always)]
pub fn get<T: ObjectType>(raw: DAT_HANDLE) -> Result<Arc<Object<T>>> {
    SLOTS.at(raw).and_then(Slot::object).ok_or(Failure(DAT_INVALID_HANDLE, T::INVALID))
}

/// As [`get`], for an object that another is to use, or none.
pub fn borrow<T: ObjectType>(raw: DAT_HANDLE) -> Result<Option<Use<T>>> {
    (!raw.is_null()).then(|| get(raw).map(Use::new)).transpose()
}

/// Frees an object that no other uses.
pub extern "C" fn free<T: ObjectType>(raw: DAT_HANDLE) -> DAT_RETURN {
    boundary(|| get::<T>(raw)?.free())
}

impl<T: ObjectType> Object<T> {
    pub fn free(&self) -> Result {
        require(self.users.load(Relaxed) == 0, Failure(DAT_INVALID_STATE, T::IN_USE))?;
        self.handle.revoke();
        Ok(())
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T> Use<T> {
    pub fn new(object: Arc<Object<T>>) -> Self {
        object.users.fetch_add(1, Relaxed);
        Self(object)
    }
}

/// The handle of what is used, or null.
pub fn raw<T>(used: &Option<Use<T>>) -> DAT_HANDLE {
    used.as_ref().map_or(std::ptr::null_mut(), |used| used.handle.raw())
}

impl<T> Clone for Use<T> {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.0))
    }
}

impl<T> Deref for Use<T> {
    type Target = Object<T>;

    fn deref(&self) -> &Object<T> {
        &self.0
    }
}

impl<T> Drop for Use<T> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}

/// The slot and the type of an object of any type.
fn any(raw: DAT_HANDLE) -> Result<(&'static Slot, DAT_HANDLE_TYPE)> {
    let found = SLOTS.at(raw).and_then(|slot| Some((slot, lock(&slot.entry).as_ref()?.kind)));
    found.ok_or(Failure(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE1))
}

pub unsafe extern "C" fn set_context(raw: DAT_HANDLE, context: DAT_CONTEXT) -> DAT_RETURN {
    // SAFETY: `as_64` spans the whole union, and any bits are a valid `u64`.
    boundary(|| any(raw).map(|(slot, _)| slot.context.store(unsafe { context.as_64 }, Relaxed)))
}

pub unsafe extern "C" fn get_context(raw: DAT_HANDLE, out: *mut DAT_CONTEXT) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_get_consumer_context` takes a pointer to a `DAT_CONTEXT` to fill.
        unsafe { Out::required(out, 2) }?.set(DAT_CONTEXT { as_64: any(raw)?.0.context.load(Relaxed) });
        Ok(())
    })
}

pub unsafe extern "C" fn get_type(raw: DAT_HANDLE, out: *mut DAT_HANDLE_TYPE) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_get_handle_type` takes a pointer to a `DAT_HANDLE_TYPE` to fill.
        unsafe { Out::required(out, 2) }?.set(any(raw)?.1);
        Ok(())
    })
}
