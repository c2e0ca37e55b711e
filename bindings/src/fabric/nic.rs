//! The description of a domain's RDMA device, from which runtimes choose the nearest.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use hawser_transport::RdmaDevice;

use super::error::{boundary, require};
use super::handle::header;
use super::output::write_text;
use super::sys::*;
use super::table::table;

/// libfabric frees and copies it through its table, so it can live in Rust's heap.
#[repr(C)]
struct Nic {
    descriptor: fid_nic,
    device_attr: fi_device_attr,
    bus_attr: fi_bus_attr,
    link_attr: fi_link_attr,
    name: CString,
    device: RdmaDevice,
}

static FID: fi_ops = table!(fi_ops { close: close, control: control, tostr: tostr } unsupported { bind, ops_open });

pub fn describe(device: &RdmaDevice) -> *mut fid_nic {
    let name = CString::new(&*device.name).unwrap_or_default();
    let mut bus_attr = fi_bus_attr::default();
    if let Some(pci) = device.pci
        && let Ok(domain_id) = pci.domain.try_into()
    {
        bus_attr.bus_type = FI_BUS_PCI;
        bus_attr.attr.pci =
            fi_pci_attr { domain_id, bus_id: pci.bus, device_id: pci.device, function_id: pci.function };
    }
    let link_attr = fi_link_attr {
        address: null_mut(),
        mtu: device.mtu as usize,
        speed: device.bits_per_second.try_into().unwrap_or(usize::MAX),
        state: FI_LINK_UP,
        network_type: if device.is_infiniband { c"InfiniBand" } else { c"Ethernet" }.as_ptr().cast_mut(),
    };
    let (descriptor, device_attr) = Default::default();
    let nic = Nic { descriptor, device_attr, bus_attr, link_attr, name, device: device.clone() };
    let nic = Box::into_raw(Box::new(nic));
    // SAFETY: the box was just made, and stays where it is until it is closed.
    unsafe {
        (*nic).device_attr.name = (*nic).name.as_ptr().cast_mut();
        (*nic).descriptor = fid_nic {
            fid: header(FI_CLASS_NIC, &FID, null_mut()),
            device_attr: &raw mut (*nic).device_attr,
            bus_attr: &raw mut (*nic).bus_attr,
            link_attr: &raw mut (*nic).link_attr,
            prov_attr: null_mut(),
        };
    }
    nic.cast()
}

unsafe extern "C" fn close(nic: *mut fid) -> c_int {
    // SAFETY: this table is only on what `describe` boxed, and nothing uses that after `fi_close`.
    drop(unsafe { Box::from_raw(nic.cast::<Nic>()) });
    0
}

unsafe extern "C" fn control(nic: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    boundary(|| {
        require(command as u32 == FI_DUP, FI_ENOSYS)?;
        require(!out.is_null(), FI_EINVAL)?;
        // SAFETY: this table is only on what `describe` boxed, and `FI_DUP` takes a pointer to fill.
        unsafe { out.cast::<*mut fid_nic>().write(describe(&(*nic.cast::<Nic>()).device)) };
        Ok(())
    })
}

/// Appends to the text in `out`, as `fi_tostr` expects.
unsafe extern "C" fn tostr(nic: *const fid, out: *mut c_char, room: usize) -> c_int {
    // SAFETY: this table is only on what `describe` boxed, and `fi_tostr` passes `room` bytes at `out`.
    boundary(|| unsafe {
        let RdmaDevice { name, pci, bits_per_second, mtu, .. } = &(*nic.cast::<Nic>()).device;
        let pci = pci.map_or("none".into(), |pci| pci.to_string());
        let fields =
            format_args!("name: {name}\n        pci: {pci}\n        speed: {bits_per_second}\n        mtu: {mtu}");
        let used = libc::strnlen(out, room);
        write_text(format!("    nic:\n        {fields}\n").as_bytes(), out.add(used), room - used);
        Ok(())
    })
}
