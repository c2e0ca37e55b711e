//! Opening an adapter's links.

use super::Adapter;
use crate::cm::{Managers, VerbsManager};
use crate::link::shm::BouncePools;
use crate::link::verbs::has_cards;
use crate::link::{Devices, Resources};
use crate::os::{Net, Os, local_address};
use crate::settings::Settings;
use crate::types::{Error, LinkKind};

impl Adapter {
    /// Opens those of the links in `settings` that work here, and fails if none does.
    pub(crate) fn open(settings: &Settings) -> Result<Self, Error> {
        let mut resources = Resources::new(Net::Os(Os::new(settings)?));
        let (mut links, mut verbs_manager) = (Vec::new(), None);
        let mut last_error = Error::InvalidParameter("no link is allowed".into());
        let mut verbs_fault = None;
        for &link in &settings.links {
            let opened = match link {
                LinkKind::Shm => BouncePools::new().map(|bounce| resources.bounce = Some(bounce)),
                LinkKind::Verbs => open_verbs(&mut resources, settings).map(|manager| verbs_manager = manager),
                LinkKind::Tcp => Ok(()),
                #[cfg(feature = "sim")]
                LinkKind::Sim => Err(Error::InvalidParameter("sim is no real link".into())),
            };
            let Err(error) = opened else {
                links.push(link);
                continue;
            };
            match error {
                Error::LinkUnavailable(_) if settings.verbs.is_chosen() => return Err(error),
                // A job on one host loses nothing by it, so the warning waits for a connection over tcp.
                Error::LinkUnavailable(_) if has_cards() && !links.contains(&LinkKind::Tcp) => {
                    verbs_fault = Some(error.to_string());
                }
                // Most hosts have no RDMA device, which is nothing to warn of.
                Error::LinkUnavailable(_) => tracing::debug!("the {link} link is off: {error}"),
                _ => tracing::warn!("the {link} link is off: {error}"),
            }
            last_error = error;
        }
        if links.is_empty() {
            return Err(last_error);
        }
        let mut managers = Managers::new(local_address(&links, settings)?, links, verbs_manager, settings);
        managers.verbs_fault = verbs_fault;
        check_interface(&managers, settings)?;
        Ok(Self::new(managers, resources, settings))
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulated(network: &crate::sim::Network) -> Self {
        let (node, address) = crate::sim::Node::join(network);
        let settings = Settings::default();
        let mut managers = Managers::new(address, vec![LinkKind::Sim], VerbsManager::simulated(&node), &settings);
        managers.simulate_networks(&node);
        Self::new(managers, Resources::new(Net::Sim(node)), &settings)
    }
}

fn open_verbs(resources: &mut Resources, settings: &Settings) -> Result<Option<VerbsManager>, Error> {
    resources.devices = Devices::open(settings, &mut resources.net)?;
    VerbsManager::open(resources, settings).inspect_err(|_| resources.devices = Devices::default())
}

/// Under `ucm` an address has no room for IPv6. Listening on all interfaces instead would go against the setting.
fn check_interface(managers: &Managers, settings: &Settings) -> Result<(), Error> {
    let address = managers.address();
    let lost_its_ip =
        settings.interface.is_some() && address.ud_address().is_some() && address.listening_ips().next().is_none();
    if lost_its_ip && managers.links().contains(&LinkKind::Tcp) {
        return Err(Error::InvalidParameter(
            "HAWSER_INTERFACE: with HAWSER_CM=ucm the interface needs an IPv4 address, or HAWSER_LINKS no tcp".into(),
        ));
    }
    Ok(())
}
