//! Everything a user can set: an adapter's settings, and those of jobs and MPI.

mod meeting;
#[cfg(test)]
mod tests;
mod variables;

use std::env;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::time::Duration;

use dapl_core::settings::variable::Lookup;
use dapl_core::{LinkKind, Secret, SettingInfo, SettingsError};

pub use self::meeting::MeetingPlace;
use self::variables::VARIABLES;

const DEADLOCK_TIME: Duration = Duration::from_secs(60);
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);

/// Everything a user can set.
///
/// It dereferences to [the adapter's settings](dapl_core::Settings), so those are fields too:
///
/// ```
/// let mut settings = hawser_transport::Settings::default();
/// settings.links = vec![hawser_transport::LinkKind::Tcp];
/// settings.connect_all = true;
/// ```
#[derive(Clone, Debug)]
pub struct Settings {
    adapter: dapl_core::Settings,
    /// Whether a job's peers are connected as soon as they are known, rather than on first use.
    pub connect_all: bool,
    /// Where the ranks of a job meet, or `None` for through their launcher.
    pub meet: Option<MeetingPlace>,
    /// This process's rank at the meeting place, or `None` for the one that its launcher gave it.
    pub rank: Option<usize>,
    /// How many ranks meet there, or `None` for as many as the launcher started.
    pub size: Option<usize>,
    /// The secret of the ranks that meet there.
    pub key: Option<Secret>,
    /// How long a rank waits for the others to join.
    pub join_timeout: Duration,
    /// Whether Hawser carries MPI's collectives. With `None` it does; `Some(true)` also says that no buffer is a GPU's.
    pub collectives: Option<bool>,
    /// Whether an MPI job ends with a report of where its time went.
    pub report: bool,
    /// The `.json` or `.html` file that takes the report in place of standard error.
    pub report_file: Option<PathBuf>,
    /// How long every rank of an MPI job must be blocked before it explains its deadlock, or `None` for never.
    pub deadlock_time: Option<Duration>,
    /// Whether the job then ends.
    pub aborts_on_deadlock: bool,
}

impl Settings {
    /// The defaults, changed by the process's `HAWSER_*` variables.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::from_lookup(&|name| env::var_os(name))
    }

    fn from_lookup(lookup: Lookup<'_>) -> Result<Self, SettingsError> {
        let mut settings = Self::from(dapl_core::Settings::from_lookup(lookup)?);
        for variable in VARIABLES {
            variable.read(&mut settings, lookup)?;
        }
        Ok(settings)
    }

    /// These settings with other links, best first.
    #[must_use]
    pub fn with_links(self, links: &[LinkKind]) -> Self {
        Self { adapter: self.adapter.with_links(links), ..self }
    }

    /// These settings with the verbs link on the device `name`. Opening fails if that has no usable port.
    #[must_use]
    pub fn with_rdma_device(self, name: &str) -> Self {
        Self { adapter: self.adapter.with_rdma_device(name), ..self }
    }

    /// Every setting, with its value here.
    pub fn describe(&self) -> Vec<SettingInfo> {
        let mut all = self.adapter.describe();
        all.extend(VARIABLES.iter().map(|variable| variable.describe(self)));
        all
    }

    /// Sends the log to standard error and warns of unknown `HAWSER_*` variables, unless a `tracing` subscriber is
    /// installed already.
    pub fn install_logger(&self) {
        if !self.adapter.install_logger() {
            return;
        }
        for (name, _) in env::vars_os() {
            let name = name.to_string_lossy();
            if let Some(nearest) = correct_spelling(&name) {
                tracing::warn!("{name} is not a Hawser setting and has no effect; the nearest is {nearest}");
            }
        }
    }
}

/// The nearest real name, if `name` looks like a setting and is none.
fn correct_spelling(name: &str) -> Option<&'static str> {
    let upper = name.to_uppercase();
    if !upper.starts_with("HAWSER_") {
        return None;
    }
    let known = Settings::default().describe().into_iter().map(|setting| setting.name);
    known.min_by_key(|known| strsim::levenshtein(known, &upper)).filter(|nearest| *nearest != name)
}

impl From<dapl_core::Settings> for Settings {
    /// An adapter's settings, and the defaults for the rest.
    fn from(adapter: dapl_core::Settings) -> Self {
        Self {
            adapter,
            connect_all: false,
            meet: None,
            rank: None,
            size: None,
            key: None,
            join_timeout: JOIN_TIMEOUT,
            collectives: None,
            report: false,
            report_file: None,
            deadlock_time: Some(DEADLOCK_TIME),
            aborts_on_deadlock: false,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        dapl_core::Settings::default().into()
    }
}

impl Deref for Settings {
    type Target = dapl_core::Settings;

    fn deref(&self) -> &Self::Target {
        &self.adapter
    }
}

impl DerefMut for Settings {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.adapter
    }
}
