//! The log on standard error: what it shows, and how.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use super::variable::{Value, Variable};
use super::{Settings, identity};

pub(super) const VARIABLES: &[Variable<Settings>] = &[Variable {
    name: "HAWSER_LOG",
    about: "What to log on standard error: off, error, warn, info, debug or trace, or module=level",
    set: |settings, value| {
        settings.log = LogFilter::parse(value)?;
        Ok(())
    },
    show: |settings| settings.log.to_string(),
}];

/// Each library, and its modules.
const MODULES: [(&str, &str); 3] = [
    ("dapl_core", "cache cm dat engine evd link os settings sim sync types"),
    (
        "hawser_transport",
        "api atomic bootstrap channel collective matching pool raw reduce rma settings status tagged types wire worker",
    ),
    ("hawser", "c dat fabric mpi"),
];

/// A `tracing` filter, such as `info` or `warn,dapl_core=debug`.
#[derive(Clone, Debug)]
pub struct LogFilter(Targets);

impl LogFilter {
    fn parse(value: Value<'_>) -> Result<Self, String> {
        let Self(mut targets) = Self::default();
        for item in value.items() {
            targets = match item.split_once('=') {
                Some((name, text)) => targets.with_target(module(name)?, level(text)?),
                None => targets.with_default(level(&item)?),
            };
        }
        Ok(Self(targets))
    }

    pub(super) fn install(&self) -> bool {
        tracing_subscriber::registry().with(StderrLayer).with(self.0.clone()).try_init().is_ok()
    }
}

/// The module that `text` names. What follows its second part is taken on trust.
fn module(text: &str) -> Result<String, String> {
    let name = text.trim().replace('-', "_");
    let start = name.split("::").take(2).collect::<Vec<_>>().join("::");
    let known = MODULES.iter().flat_map(|&(library, modules)| {
        modules.split_whitespace().map(move |module| format!("{library}::{module}")).chain([library.into()])
    });
    // People leave the library out.
    let distance = |known: &String| {
        let last = known.rsplit("::").next().unwrap_or_default();
        strsim::levenshtein(known, &start).min(strsim::levenshtein(last, &start) + 1)
    };
    match known.min_by_key(distance) {
        Some(nearest) if nearest != start => Err(format!("Hawser has no module {name:?}; the nearest is {nearest}")),
        _ => Ok(name),
    }
}

fn level(text: &str) -> Result<LevelFilter, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a level: use off, error, warn, info, debug or trace"))
}

impl Default for LogFilter {
    fn default() -> Self {
        Self(Targets::new().with_default(LevelFilter::WARN))
    }
}

impl fmt::Display for LogFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `tracing_subscriber`'s own layer keeps a thread-local buffer, so it panics in an exit handler, where programs often
/// close their endpoints.
struct StderrLayer;

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if let Ok(line) = format_line(event) {
            // With no standard error there is nobody to tell.
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

fn format_line(event: &Event<'_>) -> Result<String, fmt::Error> {
    let mut line = String::new();
    SystemTime.format_time(&mut Writer::new(&mut line))?;
    write!(line, " {:>5} {} {}: ", event.metadata().level(), identity::this_process(), event.metadata().target())?;
    DefaultFields::new().format_fields(Writer::new(&mut line), event)?;
    line.push('\n');
    Ok(line)
}

#[test]
fn a_module_filter_keeps_warnings_from_the_others() {
    let LogFilter(targets) = LogFilter::parse(Value("dapl-core = DEBUG")).unwrap();
    assert!(targets.would_enable("dapl_core::engine", &tracing::Level::DEBUG));
    assert!(targets.would_enable("hawser_transport", &tracing::Level::WARN));
    assert!(!targets.would_enable("hawser_transport", &tracing::Level::INFO));
}

#[test]
fn a_mistyped_module_is_refused_with_the_nearest() {
    for (typed, nearest) in [
        ("dapl_cor", "dapl_core"),
        ("hawser_transport::pol::dial", "hawser_transport::pool"),
        ("pool", "hawser_transport::pool"),
        ("hawser::mpii", "hawser::mpi"),
    ] {
        let error = LogFilter::parse(Value(&format!("info, {typed}=debug"))).unwrap_err();
        assert!(error.ends_with(&format!("the nearest is {nearest}")), "{error}");
    }
}

#[test]
fn every_module_can_be_named() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for ((library, _), folder) in MODULES.iter().zip(["dapl-core/src", "transport/src", "bindings/src"]) {
        for entry in std::fs::read_dir(root.join(folder)).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_string_lossy();
            assert!(name == "lib" || module(&format!("{library}::{name}::part")).is_ok(), "list {name} in MODULES");
        }
    }
}
