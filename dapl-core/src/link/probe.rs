//! What each link offers on this machine.

use super::Devices;
use super::shm::BouncePools;
use crate::os::interfaces::local_ips;
use crate::os::{Net, Os};
use crate::settings::Settings;
use crate::types::{Error, LinkKind};

impl LinkKind {
    /// What the link offers here, or why it cannot be used.
    pub fn probe(self, settings: &Settings) -> Result<String, Error> {
        let listen = || Os::new(settings)?.listen(self, None, 0).map_err(Error::system("listen for connections"));
        match self {
            Self::Shm => {
                listen()?;
                BouncePools::new()?;
                Ok("reaches processes on this host, in this network namespace".into())
            }
            Self::Verbs => {
                Ok(Devices::open(settings, &mut Net::Os(Os::new(settings)?))?.describe().unwrap_or_default())
            }
            Self::Tcp => {
                listen()?;
                let ips: Vec<_> = local_ips(settings.interface.as_deref())?.iter().map(ToString::to_string).collect();
                Ok(match ips.join(", ") {
                    none if none.is_empty() => {
                        "reaches this host only: no interface but loopback has an address".into()
                    }
                    ips => format!("reached at {ips}"),
                })
            }
            #[cfg(feature = "sim")]
            Self::Sim => Ok("simulated".into()),
        }
    }
}
