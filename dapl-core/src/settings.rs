//! The `HAWSER_*` variables, parsed in one place.

use std::ffi::OsString;
use std::{env, fmt, io};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::LinkKind;

const PREFIX: &str = "HAWSER_";

/// Everything a user can set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The links allowed, best first.
    pub links: Vec<LinkKind>,
    /// What is logged.
    pub log: LogFilter,
}

/// A `tracing` filter, such as `info` or `warn,dapl_core=debug`.
#[derive(Clone, Debug)]
pub struct LogFilter(Targets);

/// A setting has a value that makes no sense.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?}: {problem}")]
pub struct SettingsError {
    name: &'static str,
    value: String,
    problem: String,
}

/// One setting, as `hawser info` lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SettingInfo {
    /// The variable.
    pub name: &'static str,
    /// The value in force.
    pub value: String,
    /// The value when the variable is unset or blank.
    pub default: String,
    /// What it does.
    pub about: &'static str,
}

struct Variable {
    name: &'static str,
    about: &'static str,
    set: fn(&mut Settings, &[&str]) -> Result<(), String>,
    show: fn(&Settings) -> String,
}

const VARIABLES: &[Variable] = &[
    Variable {
        name: "HAWSER_LINKS",
        about: "The links allowed, best first",
        set: |settings, items| {
            let links = items.iter().map(|item| item.parse()).collect::<Result<Vec<_>, _>>()?;
            *settings = settings.clone().with_links(&links);
            Ok(())
        },
        show: |settings| LinkKind::list(settings.links.iter().copied()),
    },
    Variable {
        name: "HAWSER_LOG",
        about: "What to log on standard error: off, error, warn, info, debug or trace, or module=level",
        set: |settings, items| {
            settings.log = LogFilter::parse(items)?;
            Ok(())
        },
        show: |settings| settings.log.to_string(),
    },
];

impl Default for Settings {
    fn default() -> Self {
        Self { links: LinkKind::ALL.to_vec(), log: LogFilter(Targets::new().with_default(LevelFilter::WARN)) }
    }
}

impl Settings {
    /// The defaults, changed by the process's `HAWSER_*` variables.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::from_lookup(|name| env::var_os(name))
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for Variable { name, set, .. } in VARIABLES {
            let value = lookup(name).unwrap_or_default().to_string_lossy().into_owned();
            let lowered = value.to_lowercase();
            let items: Vec<_> = lowered.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
            if !items.is_empty() {
                set(&mut settings, &items).map_err(|problem| SettingsError { name, value, problem })?;
            }
        }
        Ok(settings)
    }

    /// These settings with other links, best first.
    #[must_use]
    pub fn with_links(mut self, links: &[LinkKind]) -> Self {
        self.links.clear();
        for link in links {
            if !self.links.contains(link) {
                self.links.push(*link);
            }
        }
        self
    }

    /// Every setting, with its value here.
    pub fn describe(&self) -> Vec<SettingInfo> {
        let defaults = Self::default();
        let describe = |&Variable { name, about, show, .. }| SettingInfo {
            name,
            value: show(self),
            default: show(&defaults),
            about,
        };
        VARIABLES.iter().map(describe).collect()
    }

    /// Sends the log to standard error and warns of unknown `HAWSER_*` variables, unless a `tracing` subscriber is
    /// installed already.
    pub fn install_logger(&self) {
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        if tracing_subscriber::registry().with(lines).with(self.log.0.clone()).try_init().is_ok() {
            for (name, _) in env::vars_os() {
                let name = name.to_string_lossy();
                if let Some(meant) = misspelt(&name) {
                    tracing::warn!("{name} is not a Hawser setting and has no effect; the nearest is {meant}");
                }
            }
        }
    }
}

/// The nearest real name, if `name` looks like a setting and is none.
fn misspelt(name: &str) -> Option<&'static str> {
    let upper = name.to_uppercase();
    let nearest =
        VARIABLES.iter().map(|variable| variable.name).min_by_key(|real| strsim::levenshtein(real, &upper))?;
    (upper.starts_with(PREFIX) && nearest != name).then_some(nearest)
}

impl LogFilter {
    fn parse(items: &[&str]) -> Result<Self, String> {
        let level = |text: &str| {
            let problem = || format!("{text:?} is not a level: use off, error, warn, info, debug or trace");
            text.trim().parse::<LevelFilter>().map_err(|_| problem())
        };
        items.iter().try_fold(Settings::default().log, |Self(targets), item| {
            Ok(Self(match item.split_once('=') {
                Some((module, text)) => targets.with_target(module.trim().replace('-', "_"), level(text)?),
                None => targets.with_default(level(item)?),
            }))
        })
    }
}

impl fmt::Display for LogFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, SettingsError> {
        Settings::from_lookup(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn links_are_read_as_people_type_them() {
        assert_eq!(with("HAWSER_LINKS", " TCP, ,Shm,tcp,").unwrap().links, [LinkKind::Tcp, LinkKind::Shm]);
        assert_eq!(with("HAWSER_LINKS", " , ").unwrap().links, LinkKind::ALL);
    }

    #[test]
    fn a_bad_value_is_named_with_what_would_do() {
        let message = with("HAWSER_LINKS", "shm,udp").unwrap_err().to_string();
        assert_eq!(message, r#"HAWSER_LINKS="shm,udp": "udp" is not a link: choose from shm,tcp"#);
        assert!(with("HAWSER_LOG", "inof").unwrap_err().to_string().contains(r#""inof" is not a level"#));
    }

    #[test]
    fn a_module_filter_keeps_warnings_from_the_others() {
        let LogFilter(targets) = with("HAWSER_LOG", "dapl-core = DEBUG").unwrap().log;
        assert!(targets.would_enable("dapl_core::adapter", &tracing::Level::DEBUG));
        assert!(targets.would_enable("hawser_transport", &tracing::Level::WARN));
        assert!(!targets.would_enable("hawser_transport", &tracing::Level::INFO));
    }

    #[test]
    fn an_unknown_name_is_matched_to_the_nearest() {
        assert_eq!(misspelt("HAWSER_LINK"), Some("HAWSER_LINKS"));
        assert_eq!(misspelt("hawser_log"), Some("HAWSER_LOG"));
        assert_eq!(misspelt("HAWSER_LOG"), None);
        assert_eq!(misspelt("PATH"), None);
    }
}
