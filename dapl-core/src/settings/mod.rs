//! The `HAWSER_*` variables, parsed in one place.

mod dapl;
mod log;
mod meeting;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::meeting::MeetingPlace;
use crate::types::{Choice, LinkKind, Manager, Secret};

const PREFIX: &str = "HAWSER_";
const AUTO: &str = "auto";
const RETRIES: u32 = 15;
const SILENCE_SECONDS: u32 = 30;
const JOIN_SECONDS: u32 = 120;
const MOST_RANKS: usize = 1 << 24;
const SHM_DIR: &str = "HAWSER_SHM_DIR";
const MEET: &str = "HAWSER_MEET";
const KEY: &str = "HAWSER_KEY";
/// The variables whose case, commas and spaces matter.
const VERBATIM: [&str; 3] = [SHM_DIR, MEET, KEY];

/// Everything a user can set.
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
    /// Whether a job's peers are connected as soon as they are known, rather than on first use.
    pub connect_all: bool,
    /// Where the ranks of a job meet, or `None` for through their launcher.
    pub meet: Option<MeetingPlace>,
    /// This process's rank at the meeting place, or `None` for the one that its launcher gave it.
    pub rank: Option<usize>,
    /// How many ranks meet there, or `None` for as many as the launcher started.
    pub size: Option<usize>,
    /// What the ranks that meet there share.
    pub key: Option<Secret>,
    /// How long a rank waits for the others to join.
    pub join_timeout: Duration,
    /// How connections on verbs are made.
    pub manager: Manager,
    /// How often `cma` and `ucm` repeat a step that gets no answer.
    pub manager_retries: u32,
    /// Whether `libhawser-mpi.so` carries MPI's collectives. With `None` it does, unless the MPI takes GPU buffers.
    pub collectives: Option<bool>,
    /// Whether `libhawser-mpi.so` ends a job with a table of its collectives.
    pub report: bool,
    pub(crate) verbs: VerbsSettings,
    /// DAT programs may know a peer by its IP address alone, also under `ucm`.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) serves_dat_programs: bool,
}

/// Overrides of what the verbs link would choose.
#[derive(Clone, Debug, Default)]
pub(crate) struct VerbsSettings {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub mtu: Option<u32>,
    pub pkey: Option<u16>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub tuning: Tuning,
}

/// What only uDAPL's variables change.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub(crate) struct Tuning {
    /// Lowers the port's MTU, and unlike `mtu` may exceed it.
    pub highest_mtu: u32,
    pub hop_limit: u8,
    /// The exponent in 4.096 µs × 2^n.
    pub ack_timeout: u8,
    pub ack_retries: u8,
    /// InfiniBand's code for the pause before a message that found no receive is sent again.
    pub rnr_pause: u8,
    pub rnr_retries: u8,
    pub address_milliseconds: u16,
    pub route_milliseconds: u16,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            highest_mtu: 4096,
            hop_limit: 255,
            // Half a second, so a silent peer is given up after three seconds or more.
            ack_timeout: 17,
            // Soft-RoCE takes 7 to mean for ever.
            ack_retries: 6,
            // A peer with no free receive is alive, perhaps in a debugger: retry every 0.64 ms, for ever.
            rnr_pause: 12,
            rnr_retries: 7,
            address_milliseconds: 2000,
            route_milliseconds: 2000,
        }
    }
}

impl VerbsSettings {
    /// Whether the user has asked for a certain port, so that doing without it would hide a mistake.
    pub fn is_chosen(&self) -> bool {
        self.device.is_some() || self.gid_index.is_some() || self.mtu.is_some() || self.pkey.is_some()
    }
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

type Setter = fn(&mut Settings, &[&str]) -> Result<(), String>;

struct Variable {
    name: &'static str,
    about: &'static str,
    set: Setter,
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
    Variable {
        name: "HAWSER_INTERFACE",
        about: "The one network interface to listen on, by name or by subnet",
        set: |settings, items| {
            settings.interface = single(items)?.map(Into::into);
            settings.interface.iter().try_for_each(|text| Choice::parse(text).map(drop))
        },
        show: |settings| or_auto(settings.interface.as_ref()),
    },
    Variable {
        name: "HAWSER_PORTS",
        about: "The TCP ports to listen on, as first-last",
        set: |settings, items| single(items)?.map(port_range).transpose().map(|ports| settings.ports = ports),
        show: |settings| or_auto(settings.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()))),
    },
    Variable {
        name: SHM_DIR,
        about: "A folder that containers on one host share, so that shm reaches across them",
        set: |settings, items| {
            settings.shm_dir = items.first().filter(|path| !path.eq_ignore_ascii_case("none")).map(Into::into);
            settings
                .shm_dir
                .as_ref()
                .is_none_or(|path| path.is_absolute())
                .then_some(())
                .ok_or("give an absolute path".into())
        },
        show: |settings| settings.shm_dir.as_ref().map_or("none".into(), |path| path.display().to_string()),
    },
    Variable {
        name: "HAWSER_HOST_TIMEOUT",
        about: "The seconds within which a silent host is declared dead",
        set: |settings, items| {
            let seconds = number(items, 36_000).ok().map(|seconds| seconds.unwrap_or(SILENCE_SECONDS));
            let seconds = seconds.filter(|seconds| *seconds >= 6).ok_or("give whole seconds, from 6 to 36000")?;
            settings.host_timeout = Duration::from_secs(seconds.into());
            Ok(())
        },
        show: |settings| settings.host_timeout.as_secs().to_string(),
    },
    Variable {
        name: "HAWSER_CONNECT",
        about: "When a job's ranks connect: lazy, on first use, or all, at the start",
        set: |settings, items| {
            settings.connect_all = match single(items)? {
                None | Some("lazy") => false,
                Some("all") => true,
                Some(_) => return Err("use lazy or all".into()),
            };
            Ok(())
        },
        show: |settings| if settings.connect_all { "all" } else { "lazy" }.into(),
    },
    Variable {
        name: MEET,
        about: "Where ranks meet without a launcher's help: a shared folder, or rank 0's host:port",
        set: |settings, items| MeetingPlace::parse(&items.concat()).map(|place| settings.meet = place),
        show: |settings| or_auto(settings.meet.as_ref()),
    },
    Variable {
        name: "HAWSER_RANK",
        about: "This process's rank at the meeting place, from 0",
        set: |settings, items| number(items, MOST_RANKS - 1).map(|rank| settings.rank = rank),
        show: |settings| or_auto(settings.rank),
    },
    Variable {
        name: "HAWSER_SIZE",
        about: "How many ranks meet there",
        set: |settings, items| {
            let size = number(items, MOST_RANKS).ok().filter(|size| *size != Some(0));
            size.map(|size| settings.size = size).ok_or(format!("give a number from 1 to {MOST_RANKS}"))
        },
        show: |settings| or_auto(settings.size),
    },
    Variable {
        name: KEY,
        about: "The secret of the ranks that meet there; host:port needs one",
        // It accepts anything, since an error would show the value.
        set: |settings, items| {
            let key = items.first().map(|key| key.trim()).filter(|key| !key.eq_ignore_ascii_case("none"));
            settings.key = key.map(|key| Secret::from_key(key.as_bytes()));
            Ok(())
        },
        show: |settings| settings.key.map_or("none", |_| "(hidden)").into(),
    },
    Variable {
        name: "HAWSER_JOIN_TIMEOUT",
        about: "The seconds that a rank waits for the others to join",
        set: |settings, items| {
            let seconds = number(items, 86_400).ok().map(|seconds| seconds.unwrap_or(JOIN_SECONDS));
            let seconds = seconds.filter(|seconds| *seconds > 0).ok_or("give whole seconds, from 1 to 86400")?;
            settings.join_timeout = Duration::from_secs(seconds.into());
            Ok(())
        },
        show: |settings| settings.join_timeout.as_secs().to_string(),
    },
    Variable {
        name: "HAWSER_COLLECTIVES",
        about: "Whether Hawser carries MPI's collectives: on, off, or auto for on unless MPI takes GPU buffers",
        set: |settings, items| switch(items).map(|choice| settings.collectives = choice),
        show: |settings| or_auto(settings.collectives.map(on_or_off)),
    },
    Variable {
        name: "HAWSER_REPORT",
        about: "Whether an MPI job ends with a table of its collectives: on or off",
        set: |settings, items| switch(items).map(|choice| settings.report = choice == Some(true)),
        show: |settings| on_or_off(settings.report).into(),
    },
    Variable {
        name: "HAWSER_CM",
        about: "The connection manager for verbs: scm, cma or ucm",
        set: |settings, items| {
            let named = |name| Manager::ALL.iter().copied().find(|manager| manager.to_string() == name);
            settings.manager = single(items)?.map_or(Some(Manager::Scm), named).ok_or("use scm, cma or ucm")?;
            Ok(())
        },
        show: |settings| settings.manager.to_string(),
    },
    Variable {
        name: "HAWSER_CM_RETRIES",
        about: "How often cma and ucm repeat a step that gets no answer",
        set: |settings, items| number(items, 1000).map(|count| settings.manager_retries = count.unwrap_or(RETRIES)),
        show: |settings| settings.manager_retries.to_string(),
    },
    Variable {
        name: "HAWSER_DEVICE",
        about: "The RDMA device, or device:port",
        set: |Settings { verbs, .. }, items| {
            let mut parts = single(items)?.into_iter().flat_map(|item| item.splitn(2, ':')).map(str::trim);
            verbs.device = parts.next().map(Into::into);
            number(&[parts.next().unwrap_or(AUTO)], u8::MAX).map(|port| verbs.port = port)
        },
        show: |Settings { verbs, .. }| {
            or_auto(verbs.device.as_ref()) + &verbs.port.map(|port| format!(":{port}")).unwrap_or_default()
        },
    },
    Variable {
        name: "HAWSER_GID_INDEX",
        about: "The entry of the RDMA port's GID table to send from",
        set: |settings, items| number(items, u8::MAX).map(|index| settings.verbs.gid_index = index),
        show: |settings| or_auto(settings.verbs.gid_index),
    },
    Variable {
        name: "HAWSER_MTU",
        about: "The RDMA path MTU: 256, 512, 1024, 2048 or 4096",
        set: |settings, items| {
            settings.verbs.mtu = number(items, 4096)?;
            let valid = settings.verbs.mtu.is_none_or(|mtu| mtu >= 256 && mtu.is_power_of_two());
            valid.then_some(()).ok_or("use 256, 512, 1024, 2048 or 4096".into())
        },
        show: |settings| or_auto(settings.verbs.mtu),
    },
    Variable {
        name: "HAWSER_PKEY",
        about: "The InfiniBand partition key",
        set: |settings, items| number(items, u16::MAX).map(|pkey| settings.verbs.pkey = pkey),
        show: |settings| or_auto(settings.verbs.pkey.map(|pkey| format!("{pkey:#x}"))),
    },
    Variable {
        name: "HAWSER_SERVICE_LEVEL",
        about: "The InfiniBand service level, or on RoCE the VLAN priority",
        set: |settings, items| number(items, 15).map(|level| settings.verbs.service_level = level.unwrap_or(0)),
        show: |settings| settings.verbs.service_level.to_string(),
    },
    Variable {
        name: "HAWSER_TRAFFIC_CLASS",
        about: "The traffic class of RDMA packets: on RoCE v2, four times the DSCP plus the ECN bits",
        set: |settings, items| number(items, u8::MAX).map(|class| settings.verbs.traffic_class = class.unwrap_or(0)),
        show: |settings| settings.verbs.traffic_class.to_string(),
    },
];

/// The one item, or `None` if it leaves the choice to Hawser.
fn single<'a>(items: &[&'a str]) -> Result<Option<&'a str>, String> {
    let [item] = items else { return Err("give one value".into()) };
    Ok(Some(*item).filter(|item| *item != AUTO))
}

fn number<T: TryFrom<u32> + PartialOrd + fmt::Display>(items: &[&str], most: T) -> Result<Option<T>, String> {
    let parse = |text: &str| {
        let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16)).ok();
        let value = value.and_then(|value| T::try_from(value).ok()).filter(|value| *value <= most);
        value.ok_or_else(|| format!("{text:?} is not a number from 0 to {most}"))
    };
    single(items)?.map(parse).transpose()
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give a range of ports from 1 to 65535, such as 50000-50999".into()),
    }
}

fn switch(items: &[&str]) -> Result<Option<bool>, String> {
    let parse = |word| match word {
        "on" | "yes" | "true" | "1" => Ok(true),
        "off" | "no" | "false" | "0" => Ok(false),
        _ => Err("use on or off".into()),
    };
    single(items)?.map(parse).transpose()
}

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

fn or_auto(value: Option<impl ToString>) -> String {
    value.map_or(AUTO.into(), |value| value.to_string())
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            links: LinkKind::ALL.to_vec(),
            log: LogFilter(Targets::new().with_default(LevelFilter::WARN)),
            interface: None,
            ports: None,
            shm_dir: None,
            host_timeout: Duration::from_secs(SILENCE_SECONDS.into()),
            connect_all: false,
            meet: None,
            rank: None,
            size: None,
            key: None,
            join_timeout: Duration::from_secs(JOIN_SECONDS.into()),
            manager: Manager::default(),
            manager_retries: RETRIES,
            collectives: None,
            report: false,
            verbs: VerbsSettings::default(),
            serves_dat_programs: false,
        }
    }
}

impl Settings {
    /// The defaults, changed by the process's `HAWSER_*` variables.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::from_lookup(|name| env::var_os(name))
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        VARIABLES.iter().try_for_each(|Variable { name, set, .. }| settings.apply(name, lookup(name), *set))?;
        Ok(settings)
    }

    /// Gives `set` the items of a variable, unless it is unset or blank.
    fn apply(&mut self, name: &'static str, value: Option<OsString>, set: Setter) -> Result<(), SettingsError> {
        let value = value.unwrap_or_default().to_string_lossy().into_owned();
        let lowered = value.to_lowercase();
        let mut items: Vec<_> =
            if VERBATIM.contains(&name) { vec![&*value] } else { lowered.split(',').map(str::trim).collect() };
        items.retain(|item| !item.trim().is_empty());
        if items.is_empty() {
            Ok(())
        } else {
            set(self, &items).map_err(|problem| SettingsError { name, value, problem })
        }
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
        if tracing_subscriber::registry().with(log::Lines).with(self.log.0.clone()).try_init().is_ok() {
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
    let upper = Some(name.to_uppercase()).filter(|upper| upper.starts_with(PREFIX))?;
    let nearest =
        VARIABLES.iter().map(|variable| variable.name).min_by_key(|real| strsim::levenshtein(real, &upper))?;
    (nearest != name).then_some(nearest)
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
        assert!(message.starts_with(r#"HAWSER_LINKS="shm,udp": "udp" is not a link: choose from shm,"#), "{message}");
        assert!(with("HAWSER_SERVICE_LEVEL", "16").unwrap_err().to_string().contains("from 0 to 15"));
        assert!(with("HAWSER_MTU", "1500").unwrap_err().to_string().contains("2048"));
        assert!(with("HAWSER_LOG", "inof").unwrap_err().to_string().contains(r#""inof" is not a level"#));
    }

    #[test]
    fn verbs_settings_are_read_as_people_type_them() {
        let verbs = with("HAWSER_DEVICE", " MLX5_0 : 2 ").unwrap().verbs;
        assert_eq!((verbs.device.as_deref(), verbs.port), (Some("mlx5_0"), Some(2)));
        assert_eq!(with("HAWSER_PKEY", "0X80FF").unwrap().verbs.pkey, Some(0x80ff));
        assert_eq!(with("HAWSER_CM", "UCM").unwrap().manager, Manager::Ucm);
    }

    #[test]
    fn network_settings_are_read_as_people_type_them() {
        assert_eq!(with("HAWSER_PORTS", " 5000 - 5009 ").unwrap().ports, Some(5000..=5009));
        assert_eq!(with("HAWSER_PORTS", "5000").unwrap().ports, Some(5000..=5000));
        assert_eq!(with("HAWSER_SHM_DIR", "/Jobs/a, b").unwrap().shm_dir, Some("/Jobs/a, b".into()));
        assert!(with("HAWSER_CONNECT", " ALL").unwrap().connect_all);
        for (name, value) in [
            ("HAWSER_PORTS", "9-5"),
            ("HAWSER_PORTS", "0-70000"),
            ("HAWSER_SHM_DIR", "here"),
            ("HAWSER_HOST_TIMEOUT", "5"),
            ("HAWSER_CONNECT", "some"),
            ("HAWSER_RANK", "-1"),
            ("HAWSER_SIZE", "0"),
            ("HAWSER_JOIN_TIMEOUT", "0"),
            ("HAWSER_INTERFACE", "192.0.2.0/33"),
        ] {
            assert!(with(name, value).unwrap_err().to_string().starts_with(name));
        }
    }

    #[test]
    fn a_key_keeps_its_case_and_is_never_shown() {
        let settings = with("HAWSER_KEY", " Open, Sesame\n").unwrap();
        assert_eq!(settings.key, Some(Secret::from_key(b"Open, Sesame")));
        assert!(!format!("{settings:?} {:?}", settings.describe()).contains("Sesame"));
    }

    #[test]
    fn every_default_can_be_set_as_it_is_shown() {
        for SettingInfo { name, default, .. } in Settings::default().describe() {
            assert!(with(name, &default).unwrap().describe().iter().all(|setting| setting.value == setting.default));
        }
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
