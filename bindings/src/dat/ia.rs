//! Interface adapters.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use dapl_core::{EvdId, Ia, Manager, Pz, Settings};

use super::address::SockAddr;
use super::cno::DatCno;
use super::counters::IaCounters;
use super::error::{Failure, Out, Result, boundary, count, require};
use super::evd::{self, DatEvd};
use super::handle::{self, Handle, Object, ObjectType, Use};
use super::registry::{self, RegistryEntry};
use super::service::ServiceInfo;
use super::sys::*;
use super::{Shareable, attributes, lock};

/// Programs size the async EVD for a few errors, but every endpoint on an SRQ reports its disconnection there.
const MIN_ASYNC_CAPACITY: usize = 1024;

/// What all IAs opened under one name share. In uDAPL they share a card, so programs mix their objects.
pub struct SharedDevice {
    pub core: Ia,
    pub manager: Manager,
    pub socket_address: SocketAddr,
    pub address: SockAddr,
    /// The zone of endpoints that are yet to be given one. It has no memory.
    pub placeholder_pz: Pz,
    pub evds: Mutex<HashMap<EvdId, Handle>>,
    /// The last service point at each port, whose requests may outlive it.
    pub services: Mutex<HashMap<u16, ServiceInfo>>,
    /// The provider-specific attributes, and the text that they point to.
    pub features: Shareable<(Vec<DAT_NAMED_ATTR>, CString)>,
}

/// An open IA, as its objects know it.
pub struct DatIa {
    /// Shared by IAs that share an async EVD.
    pub core: Arc<Ia>,
    pub device: Arc<SharedDevice>,
    pub line: &'static RegistryEntry,
    pub counters: IaCounters,
    handle: OnceLock<Handle>,
    members: Mutex<HashMap<Handle, DAT_HANDLE_TYPE>>,
}

/// What an IA's handle names.
pub struct IaHandle {
    pub async_evd: Option<Use<DatEvd>>,
}

impl ObjectType for IaHandle {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_IA;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_IA;
}

impl SharedDevice {
    fn open(line: &RegistryEntry) -> Result<Self> {
        // A return code cannot say why, and the log's own setting may be what is wrong.
        let complain = |why: &dyn std::fmt::Display, failure| {
            // With no standard error there is nobody to tell.
            let _ = std::io::stderr().write_all(format!("hawser: cannot open {:?}: {why}\n", line.name).as_bytes());
            failure
        };
        let settings = Settings::for_dat(&line.instance_data).map_err(|why| complain(&why, Failure::argument(1)))?;
        // The transport's settings know every variable, so they can tell a misspelt one.
        hawser_transport::Settings::from(settings.clone()).install_logger();
        let core = Ia::open(&settings)
            .map_err(|why| complain(&why, Failure(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE)))?;
        Ok(Self {
            manager: settings.manager,
            socket_address: core.socket_address(),
            address: SockAddr::new(core.socket_address()),
            placeholder_pz: Pz::new(&core)?,
            evds: Mutex::default(),
            services: Mutex::default(),
            features: Shareable(attributes::features(&core, settings.manager)),
            core,
        })
    }

    /// The handle of an EVD, or null if that is freed.
    pub fn evd(&self, id: EvdId) -> DAT_EVD_HANDLE {
        lock(&self.evds).get(&id).map_or(std::ptr::null_mut(), |handle| handle.raw())
    }
}

impl DatIa {
    pub fn get(raw: DAT_IA_HANDLE) -> Result<Arc<Self>> {
        handle::get::<IaHandle>(raw).map(|opened| Arc::clone(&opened.ia))
    }

    /// Its handle, as the consumer knows it.
    pub fn raw(&self) -> DAT_IA_HANDLE {
        self.handle.get().map_or(std::ptr::null_mut(), |handle| registry::consumers_handle(handle.raw()))
    }

    pub fn add_member(&self, handle: Handle, kind: DAT_HANDLE_TYPE) {
        lock(&self.members).insert(handle, kind);
        self.counters.created(kind);
    }

    pub fn remove_member(&self, handle: Handle, kind: DAT_HANDLE_TYPE) {
        lock(&self.members).remove(&handle);
        self.counters.freed(kind);
    }

    fn revoke_all(&self) {
        let members: Vec<_> = lock(&self.members).keys().copied().collect();
        for handle in members {
            handle.object::<DatEvd>().inspect(|evd| evd.core.abort());
            handle.object::<DatCno>().inspect(|cno| cno.core.abort());
            handle.revoke();
        }
    }
}

/// Opens an IA that reports to the async EVD `given`, or to a new one if that is null.
pub fn open_named(name: &CStr, async_capacity: usize, given: DAT_EVD_HANDLE) -> Result<Arc<Object<IaHandle>>> {
    let line = RegistryEntry::named(name)?;
    let device = line.share_device(|| SharedDevice::open(line))?;
    let not_async = Failure(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC);
    let given = handle::borrow::<DatEvd>(given).map_err(|_| not_async)?;
    let core = match &given {
        Some(evd) if Arc::ptr_eq(&evd.ia.device, &device) && evd.ia.core.async_evd().id() == evd.core.id() => {
            Arc::clone(&evd.ia.core)
        }
        Some(_) => return Err(not_async),
        None => Arc::new(device.core.sibling()?),
    };
    let (counters, handle, members) = Default::default();
    let ia = Arc::new(DatIa { core, device, line, counters, handle, members });
    let make = |handle| {
        ia.handle.get_or_init(|| handle);
        if given.is_some() {
            return Ok(IaHandle { async_evd: given });
        }
        ia.core.async_evd().resize(async_capacity.max(MIN_ASYNC_CAPACITY))?;
        Ok(IaHandle {
            async_evd: Some(Use::new(evd::adopt(&ia, ia.core.async_evd().clone(), DAT_EVD_ASYNC_FLAG, None)?)),
        })
    };
    handle::create(&ia, make).inspect_err(|_| ia.revoke_all())
}

pub unsafe extern "C" fn open(
    name: *mut c_char,
    async_capacity: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    out: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        require(!name.is_null(), Failure::argument(1))?;
        // SAFETY: `dat_ia_open` takes a string, an EVD handle to read and replace, and an IA handle to fill.
        let (name, async_evd, out) = unsafe { (CStr::from_ptr(name), async_evd.as_mut(), Out::required(out, 4)?) };
        let async_evd = async_evd.ok_or(Failure::argument(3))?;
        let is_elsewhere = *async_evd == DAT_EVD_ASYNC_EXISTS;
        let given = if is_elsewhere { std::ptr::null_mut() } else { *async_evd };
        let opened = open_named(name, count(async_capacity, 2)?, given)?;
        *async_evd = if is_elsewhere { DAT_EVD_OUT_OF_SCOPE } else { handle::raw(&opened.async_evd) };
        out.set(opened.handle.raw());
        Ok(())
    })
}

pub extern "C" fn close(raw: DAT_IA_HANDLE, flags: DAT_CLOSE_FLAGS) -> DAT_RETURN {
    boundary(|| {
        let opened = handle::get::<IaHandle>(raw)?;
        require(matches!(flags, DAT_CLOSE_ABRUPT_FLAG | DAT_CLOSE_GRACEFUL_FLAG), Failure::argument(2))?;
        // The consumer made neither the async EVD nor the requests.
        let is_consumers = |(handle, kind): (&Handle, &DAT_HANDLE_TYPE)| {
            !matches!(*kind, DAT_HANDLE_TYPE_IA | DAT_HANDLE_TYPE_CR) && handle.raw() != handle::raw(&opened.async_evd)
        };
        let owns_evd = opened.async_evd.as_ref().is_some_and(|evd| Arc::ptr_eq(&evd.ia, &opened.ia));
        let lends_evd = owns_evd && Arc::strong_count(&opened.ia.core) > 1;
        let is_in_use =
            flags == DAT_CLOSE_GRACEFUL_FLAG && (lends_evd || lock(&opened.ia.members).iter().any(is_consumers));
        require(!is_in_use, Failure(DAT_INVALID_STATE, DAT_INVALID_STATE_IA_IN_USE))?;
        if Arc::strong_count(&opened.ia.core) == 1 {
            opened.ia.core.close();
        }
        opened.ia.revoke_all();
        Ok(())
    })
}
