//! Where to connect to.

use super::{IaAddress, Secret};

/// The service point to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its adapter.
    pub address: IaAddress,
    /// Its connection qualifier.
    pub qualifier: u16,
    /// The secret it listens with.
    pub secret: Option<Secret>,
}
