//! Address vectors. A map and a table are the same thing here: an `fi_addr_t` is an index.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::slice;

use hawser_transport::Address;

use super::error::{Errno, Result, boundary, require};
use super::handle::{self, enter, header};
use super::output::{write_bytes, write_text};
use super::sys::*;
use super::table::{pointer, table};

#[derive(Default)]
pub struct AddressVector {
    addresses: Vec<Option<Address>>,
    /// Indices of removed addresses. A table must hand out the lowest unused one.
    vacant: BTreeSet<usize>,
}

impl AddressVector {
    pub fn get(&self, index: fi_addr_t) -> Result<&Address> {
        self.addresses.get(index as usize).and_then(Option::as_ref).ok_or(Errno(FI_EINVAL))
    }

    fn insert(&mut self, address: Address) -> fi_addr_t {
        let index = self.vacant.pop_first().unwrap_or_else(|| {
            self.addresses.push(None);
            self.addresses.len() - 1
        });
        self.addresses[index] = Some(address);
        index as fi_addr_t
    }

    fn remove(&mut self, index: fi_addr_t) -> Result {
        self.addresses.get_mut(index as usize).and_then(Option::take).ok_or(Errno(FI_EINVAL))?;
        self.vacant.insert(index as usize);
        Ok(())
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_av = table!(fi_ops_av {
    insert: insert,
    remove: remove,
    lookup: lookup,
    straddr: straddr,
} unsupported {
    insertsvc, insertsym, av_set,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_mut().ok_or(Errno(FI_EINVAL))?;
            // MPICH takes a named vector that opens for one that another process has filled.
            require(attr.name.is_null() && attr.flags & !FI_SYMMETRIC == 0, FI_ENOSYS)?;
            require(attr.type_ <= FI_AV_TABLE, FI_EINVAL)?;
            if attr.type_ == FI_AV_UNSPEC {
                attr.type_ = FI_AV_TABLE;
            }
            let key = domain.with(|access| access.sink().vectors.insert(AddressVector::default()));
            Ok((fid_av { fid: header(FI_CLASS_AV, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(av: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::close::<fid_av>(av, |av| {
            av.domain.with(|access| {
                let objects = access.sink();
                require(objects.endpoints.iter().all(|(_, endpoint)| endpoint.vector != Some(av.key)), FI_EBUSY)?;
                objects.vectors.remove(av.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    let errors = if flags & FI_SYNC_ERR != 0 { context.cast::<c_int>() } else { std::ptr::null_mut() };
    // SAFETY: by the caller's contract each of the three arrays, where given, has `count` elements.
    unsafe {
        enter(av, |av| {
            require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
            require(count == 0 || !addresses.is_null(), FI_EINVAL)?;
            av.domain.with(|access| {
                let vector = &mut access.sink().vectors[av.key];
                let mut inserted = 0;
                for i in 0..count {
                    let index = Address::from_bytes(&*addresses.cast::<[u8; Address::LEN]>().add(i))
                        .map(|address| vector.insert(address))
                        .inspect_err(|error| tracing::warn!("fi_av_insert skips address {i} of {count}: {error}"));
                    inserted += usize::from(index.is_ok());
                    if !errors.is_null() {
                        errors.add(i).write(if index.is_ok() { 0 } else { FI_EINVAL as c_int });
                    }
                    if !indices.is_null() {
                        indices.add(i).write(index.unwrap_or(FI_ADDR_NOTAVAIL));
                    }
                }
                Ok(inserted)
            })
        })
    }
}

unsafe extern "C" fn remove(av: *mut fid_av, indices: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: by the caller's contract `indices` has `count` elements.
    unsafe {
        enter(av, |av| {
            require(flags == 0, FI_EBADFLAGS)?;
            require(count == 0 || !indices.is_null(), FI_EINVAL)?;
            av.domain.with(|access| {
                let objects = access.sink();
                (0..count).map(|i| indices.add(i).read()).try_for_each(|index| {
                    let users = objects.endpoints.iter_mut().filter(|(_, endpoint)| endpoint.vector == Some(av.key));
                    users.for_each(|(_, endpoint)| endpoint.forget(index));
                    objects.vectors[av.key].remove(index)
                })
            })
        })
    }
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        enter(av, |av| {
            let bytes = av.domain.with(|access| access.sink().vectors[av.key].get(index).map(Address::to_bytes))?;
            // Unlike `fi_getname`, this call truncates without an error.
            write_bytes(&bytes, out, len).map(drop)
        })
    }
}

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    address: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: by the caller's contract `address` is a whole address, and `out` has room for `*len` bytes.
    let code: c_int = boundary(|| unsafe {
        require(!address.is_null() && !len.is_null(), FI_EINVAL)?;
        let text = match Address::from_bytes(slice::from_raw_parts(address.cast(), Address::LEN)) {
            Ok(address) => format!("hawser://{address}"),
            Err(error) => error.to_string(),
        };
        write_text(text.as_bytes(), out, *len);
        *len = text.len() + 1;
        Ok(())
    });
    if code == 0 { out } else { std::ptr::null() }
}
