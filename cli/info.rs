//! `hawser info`: what this installation can do on this host, and what it lacks.

use std::io::{self, Write};
use std::path::PathBuf;

use hawser_transport::{LinkKind, Settings, limits, probe_registration_cache};
use serde::Serialize;

use crate::error::Error;
use crate::launcher::{Launcher, Mpi};
use crate::provider::Provider;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    provider: Option<String>,
    links: Vec<Link>,
    registration_cache: RegistrationCache,
    settings: Vec<Setting>,
    limits: Vec<Limit>,
    launchers: Vec<Installation>,
    /// Each entry says what is missing and how to get it.
    missing: Vec<String>,
}

#[derive(Serialize)]
struct Link {
    name: String,
    allowed: bool,
    available: bool,
    detail: String,
}

#[derive(Serialize)]
struct RegistrationCache {
    available: bool,
    detail: String,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    default: String,
    about: &'static str,
}

#[derive(Serialize)]
struct Limit {
    name: &'static str,
    value: u64,
    unit: &'static str,
    about: &'static str,
}

#[derive(Serialize)]
struct Installation {
    path: String,
    mpi: Mpi,
    version: String,
    /// `None` if the MPI's tool that would say is absent.
    libfabric: Option<bool>,
}

pub fn show(options: &Options, settings: &Settings) -> Result<(), Error> {
    let report = Report::gather(settings);
    let mut out = io::stdout().lock();
    if options.json {
        serde_json::to_writer_pretty(&mut out, &report).map_err(io::Error::from)?;
        Ok(writeln!(out)?)
    } else {
        Ok(report.write(&mut out)?)
    }
}

impl Report {
    fn gather(settings: &Settings) -> Self {
        let provider = Provider::locate();
        let links: Vec<_> = LinkKind::ALL.iter().map(|&kind| Link::probe(kind, settings)).collect();
        let launchers = installations();

        let mut missing: Vec<_> = provider.as_ref().err().map(Error::to_string).into_iter().collect();
        let absent = links.iter().filter(|link| link.allowed && !link.available);
        missing.extend(absent.map(|link| format!("the {} link: {}", link.name, link.detail)));
        if launchers.is_empty() {
            missing.push("no mpiexec is on PATH: add your MPI's bin directory, or `apt install openmpi-bin`".into());
        }

        let settings = settings.describe().into_iter().map(|setting| Setting {
            name: setting.name,
            value: setting.value,
            default: setting.default,
            about: setting.about,
        });
        Self {
            version: env!("CARGO_PKG_VERSION"),
            provider: provider.ok().map(|provider| provider.library().display().to_string()),
            links,
            registration_cache: RegistrationCache::probe(),
            settings: settings.collect(),
            limits: Limit::all(),
            launchers,
            missing,
        }
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "Hawser {}", self.version)?;
        section(out, "Provider", self.provider.iter().map(|path| [path.clone()]))?;
        section(out, "Links", self.links.iter().map(Link::row))?;
        section(out, "Registration cache", [self.registration_cache.row()].into_iter())?;
        section(out, "Settings", self.settings.iter().map(Setting::row))?;
        section(out, "Limits", self.limits.iter().map(Limit::row))?;
        section(out, "MPI launchers", self.launchers.iter().map(Installation::row))?;
        section(out, "Missing", self.missing.iter().map(|advice| [advice.clone()]))
    }
}

impl Link {
    fn probe(kind: LinkKind, settings: &Settings) -> Self {
        let probed = kind.probe(settings);
        Self {
            name: kind.to_string(),
            allowed: settings.links.contains(&kind),
            available: probed.is_ok(),
            detail: probed.unwrap_or_else(|reason| reason.to_string()),
        }
    }

    fn row(&self) -> [String; 3] {
        let state = match (self.available, self.allowed) {
            (false, _) => "unavailable",
            (true, false) => "not in HAWSER_LINKS",
            (true, true) => "ready",
        };
        [self.name.clone(), state.into(), self.detail.clone()]
    }
}

impl RegistrationCache {
    fn probe() -> Self {
        let probed = probe_registration_cache();
        let detail = match &probed {
            Ok(()) => "on verbs, the buffers of long messages stay registered".into(),
            Err(reason) => {
                format!("on verbs, each long message is copied or registers its buffer, which is slower: {reason}")
            }
        };
        Self { available: probed.is_ok(), detail }
    }

    fn row(&self) -> [String; 2] {
        [if self.available { "on" } else { "off" }.into(), self.detail.clone()]
    }
}

impl Setting {
    fn row(&self) -> [String; 2] {
        [format!("{}={}", self.name, self.value), format!("{} (default: {})", self.about, self.default)]
    }
}

impl Limit {
    fn all() -> Vec<Self> {
        let bytes = |name, value: usize, about| Self { name, value: value as u64, unit: "bytes", about };
        vec![
            bytes("max_message", limits::MAX_MESSAGE, "longest message"),
            bytes("max_inject", limits::MAX_INJECT, "longest message that can be sent without a completion"),
            bytes("early_budget", limits::EARLY_BUDGET, "memory for early messages before senders are slowed"),
            bytes("peer_window", limits::PEER_WINDOW, "short messages that one peer may have on their way"),
            Self {
                name: "connect_timeout",
                value: limits::CONNECT_TIMEOUT.as_secs(),
                unit: "seconds",
                about: "longest wait for all peers under HAWSER_CONNECT=all",
            },
            Self {
                name: "pending_handshakes",
                value: limits::PENDING_HANDSHAKES as u64,
                unit: "streams",
                about: "incoming connections that have yet to prove themselves",
            },
            Self {
                name: "close_timeout",
                value: limits::CLOSE_TIMEOUT.as_secs(),
                unit: "seconds",
                about: "longest wait for unsent messages when an endpoint closes",
            },
        ]
    }

    fn row(&self) -> [String; 3] {
        [self.name.into(), format!("{} {}", self.value, self.unit), self.about.into()]
    }
}

impl Installation {
    fn row(&self) -> [String; 3] {
        let libfabric = match self.libfabric {
            Some(true) => "can also use --libfabric",
            Some(false) => "cannot use --libfabric",
            None => "",
        };
        [self.path.clone(), format!("{} {}", self.mpi.name(), self.version), libfabric.into()]
    }
}

/// One entry for each MPI on `PATH`, however many names its launcher has.
fn installations() -> Vec<Installation> {
    let mut seen: Vec<(PathBuf, Mpi)> = Vec::new();
    let mut found = Vec::new();
    for launcher in Launcher::all() {
        let Some((mpi, version)) = launcher.identify() else { continue };
        let identity = (launcher.tool("mpiexec"), mpi);
        if !seen.contains(&identity) {
            seen.push(identity);
            let path = launcher.path().display().to_string();
            found.push(Installation { path, mpi, version, libfabric: launcher.has_libfabric(mpi) });
        }
    }
    found
}

/// A heading over aligned columns.
fn section<const N: usize>(
    out: &mut impl Write,
    heading: &str,
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = rows.collect();
    writeln!(out, "\n{heading}{}", if rows.is_empty() { "\n  none" } else { "" })?;
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let line: String = (0..N).map(|column| format!("  {:1$}", row[column], width(column))).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
