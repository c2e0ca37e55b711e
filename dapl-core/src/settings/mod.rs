//! What an adapter can be told, and the `HAWSER_*` variables that tell it.

#![deny(unsafe_code)]

mod dapl;
#[doc(hidden)]
pub mod identity;
mod log;
mod network;
#[cfg(test)]
mod tests;
pub mod variable;
mod verbs;

use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use self::log::LogFilter;
use self::variable::{Lookup, Variable};
pub use self::variable::{SettingInfo, SettingsError};
#[cfg(feature = "verbs")]
pub(crate) use self::verbs::Tuning;
pub(crate) use self::verbs::VerbsSettings;
use crate::types::{LinkKind, Manager};

const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const MANAGER_RETRIES: u32 = 15;

/// The settings of an adapter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The links allowed, best first.
    pub links: Vec<LinkKind>,
    /// What is logged.
    pub log: LogFilter,
    /// The network interface to listen on, by its name or its subnet, or `None` for all.
    pub interface: Option<String>,
    /// The TCP ports to choose from, or `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
    /// A folder through which shm reaches processes in this host's other network namespaces.
    pub shm_dir: Option<PathBuf>,
    /// The time within which a host that has gone silent is declared dead. It is at least six seconds.
    pub host_timeout: Duration,
    /// How connections on verbs are made.
    pub manager: Manager,
    /// How often `cma` and `ucm` repeat a step that gets no answer.
    pub manager_retries: u32,
    links_are_explicit: bool,
    pub(crate) verbs: VerbsSettings,
    /// DAT programs may know a peer by its IP address alone, also under `ucm`.
    pub(crate) serves_dat_programs: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            links: LinkKind::ALL.to_vec(),
            log: LogFilter::default(),
            interface: None,
            ports: None,
            shm_dir: None,
            host_timeout: HOST_TIMEOUT,
            manager: Manager::default(),
            manager_retries: MANAGER_RETRIES,
            links_are_explicit: false,
            verbs: VerbsSettings::default(),
            serves_dat_programs: false,
        }
    }
}

fn variables() -> impl Iterator<Item = &'static Variable<Settings>> {
    [network::VARIABLES, verbs::VARIABLES, log::VARIABLES].into_iter().flatten()
}

impl Settings {
    /// The defaults, changed by the process's `HAWSER_*` variables.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::from_lookup(&|name| env::var_os(name))
    }

    /// The defaults, changed by the variables that `lookup` finds.
    pub fn from_lookup(lookup: Lookup<'_>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        settings.read_variables(lookup)?;
        Ok(settings)
    }

    fn read_variables(&mut self, lookup: Lookup<'_>) -> Result<(), SettingsError> {
        variables().try_for_each(|variable| variable.read(self, lookup))
    }

    /// These settings with other links, best first.
    #[must_use]
    pub fn with_links(mut self, links: &[LinkKind]) -> Self {
        self.set_links(links);
        self
    }

    fn set_links(&mut self, links: &[LinkKind]) {
        self.links_are_explicit = true;
        self.links.clear();
        for link in links {
            if !self.links.contains(link) {
                self.links.push(*link);
            }
        }
    }

    /// Whether `HAWSER_LINKS` or [`with_links`](Self::with_links) named the links, even if it named the default ones.
    pub fn links_are_explicit(&self) -> bool {
        self.links_are_explicit
    }

    /// Every setting, with its value here.
    pub fn describe(&self) -> Vec<SettingInfo> {
        variables().map(|variable| variable.describe(self)).collect()
    }

    /// Sends the log to standard error. False if a `tracing` subscriber is installed already, which then stays.
    pub fn install_logger(&self) -> bool {
        self.log.install()
    }
}
