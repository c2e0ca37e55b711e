//! The launcher's PMIx, through a libpmix that is opened when it is needed.
//!
//! The layouts and constants are those of the PMIx standard's ABI, which has not changed since libpmix 2.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{mem, ptr};

use libloading::Library;

use super::board::Board;
use super::store::KeyValueStore;
use super::{Position, Result};

const LIBRARY: &str = "libpmix.so.2";
const WHOLE_JOB: u32 = u32::MAX - 1;
const GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    int: c_int,
    uint32: u32,
    /// As large as the members that are not used here.
    whole: [u64; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

struct Functions {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

enum Found {
    Number(u32),
    Text(Vec<u8>),
    Other,
}

/// A connection to the launcher's PMIx server.
pub(super) struct Pmix {
    functions: Functions,
    me: Process,
    position: Position,
}

impl Pmix {
    /// `expected` is the position that the launcher's variables give, if they do.
    pub fn init(expected: Option<Position>) -> Result<Self> {
        let functions = Functions::load().map_err(|cause| {
            let remedy = "add its library's folder to LD_LIBRARY_PATH, or set HAWSER_MEET";
            format!("the launcher offers PMIx, but {cause}: {remedy}")
        })?;
        let mut me = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable, and there are no options.
        functions.check("PMIx_Init", unsafe { (functions.init)(&mut me, ptr::null_mut(), 0) })?;
        let Found::Number(size) = functions.get(&me.whole_job(), "pmix.job.size", &[])? else {
            return Err("PMIx gives no job size".into());
        };
        let position = Position { rank: me.rank as usize, size: size as usize };

        // A library that cannot reach its server may carry on as a job of one, in a namespace of its own.
        let namespace: Vec<_> = me.namespace.iter().map(|letter| *letter as u8).take_while(|byte| *byte != 0).collect();
        if std::env::var_os("PMIX_NAMESPACE").is_none_or(|given| given.as_encoded_bytes() != namespace)
            || expected.is_some_and(|expected| expected != position)
        {
            return Err(format!(
                "{LIBRARY} did not find the launcher's job: put the launcher's own on LD_LIBRARY_PATH"
            ));
        }
        Ok(Self { functions, me, position })
    }

    /// Takes another reference to the connection that the process's MPI has. A second copy of the library would make
    /// a second connection in the same name.
    pub fn share() -> Option<impl Board> {
        // SAFETY: with `RTLD_NOLOAD`, no initialiser runs.
        unsafe { libloading::os::unix::Library::open(Some(LIBRARY), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
        std::env::var_os("PMIX_NAMESPACE")?;
        Self::init(None).ok().map(Shared)
    }
}

impl KeyValueStore for Pmix {
    fn position(&self) -> Position {
        self.position
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.functions.put(key, value)
    }

    fn fence(&mut self) -> Result<()> {
        self.functions.fence(&self.me.whole_job(), true)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        match self.functions.get(&Process { rank: rank as u32, ..self.me }, key, &[])? {
            Found::Text(text) => Ok(text),
            _ => Err(format!("{key} is not a string")),
        }
    }

    fn finalize(self) -> Result<()> {
        // A server may drop the data of a process that has finished, so wait until all have read it.
        self.functions.fence(&self.me.whole_job(), false)?;
        // SAFETY: it matches the `PMIx_Init` that made `self`, and there are no options.
        self.functions.check("PMIx_Finalize", unsafe { (self.functions.finalize)(ptr::null(), 0) })
    }
}

struct Shared(Pmix);

impl Board for Shared {
    fn post(&mut self, key: &str, value: &str) -> bool {
        self.0.functions.put(key, value).is_ok()
    }

    fn read(&mut self, rank: usize, key: &str) -> Option<String> {
        // With "pmix.get.refresh", PMIx 5 never finds a value that is posted late.
        let options = [Info::number("pmix.timeout", 1)];
        match self.0.functions.get(&Process { rank: rank as u32, ..self.0.me }, key, &options) {
            Ok(Found::Text(text)) => String::from_utf8(text).ok(),
            _ => None,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: it matches the `PMIx_Init` that made this, and only drops a reference.
        unsafe { (self.0.functions.finalize)(ptr::null(), 0) };
    }
}

impl Info {
    fn new(key: &str, kind: u16) -> Self {
        let mut info = Self { key: [0; 512], flags: 0, value: Value { kind, data: Data { whole: [0; 3] } } };
        info.key[..key.len()].copy_from_slice(key.as_bytes());
        info
    }

    fn flag(key: &str, flag: bool) -> Self {
        let mut info = Self::new(key, BOOL);
        info.value.data.flag = flag;
        info
    }

    fn number(key: &str, number: c_int) -> Self {
        let mut info = Self::new(key, INT);
        info.value.data.int = number;
        info
    }
}

impl Process {
    fn whole_job(self) -> Self {
        Self { rank: WHOLE_JOB, ..self }
    }
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libpmix has no initialiser with preconditions, the types are its header's, and it stays loaded.
        unsafe {
            let library = mem::ManuallyDrop::new(Library::new(LIBRARY)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        Err(format!("{call} failed: {}", unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy()))
    }

    fn put(&self, key: &str, text: &str) -> Result<()> {
        let key = c_string(key);
        let text = c_string(text);
        let mut value = Value { kind: STRING, data: Data { whole: [0; 3] } };
        value.data.string = text.as_ptr();
        // SAFETY: both strings outlive the call, which copies them.
        self.check("PMIx_Put", unsafe { (self.put)(GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the library is initialised.
        self.check("PMIx_Commit", unsafe { (self.commit)() })
    }

    fn fence(&self, job: &Process, collect: bool) -> Result<()> {
        let option = Info::flag("pmix.collect", collect);
        // SAFETY: there is one process and one option, and both outlive the call.
        self.check("PMIx_Fence", unsafe { (self.fence)(job, 1, &option, 1) })
    }

    fn get(&self, process: &Process, key: &str, options: &[Info]) -> Result<Found> {
        let key = c_string(key);
        let first = options.first().map_or(ptr::null(), |_| options.as_ptr());
        let mut value = ptr::null_mut();
        // SAFETY: the arguments outlive the call, and `value` is writable.
        self.check("PMIx_Get", unsafe { (self.get)(process, key.as_ptr(), first, options.len(), &mut value) })?;
        // SAFETY: a value's kind says which member is set. It and its string come from `malloc`, and are the caller's.
        unsafe {
            let found = match value.as_ref() {
                Some(Value { kind: UINT32, data }) => Found::Number(data.uint32),
                Some(Value { kind: STRING, data }) if !data.string.is_null() => {
                    let text = CStr::from_ptr(data.string).to_bytes().to_vec();
                    libc::free(data.string.cast_mut().cast());
                    Found::Text(text)
                }
                _ => Found::Other,
            };
            libc::free(value.cast());
            Ok(found)
        }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("keys and hexadecimal digits hold no zero")
}
