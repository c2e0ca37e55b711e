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

use super::Settings;
use super::variable::{Value, Variable};

pub(super) const VARIABLES: &[Variable<Settings>] = &[Variable {
    name: "HAWSER_LOG",
    about: "What to log on standard error: off, error, warn, info, debug or trace, or module=level",
    set: |settings, value| {
        settings.log = LogFilter::parse(value)?;
        Ok(())
    },
    show: |settings| settings.log.to_string(),
}];

/// A `tracing` filter, such as `info` or `warn,dapl_core=debug`.
#[derive(Clone, Debug)]
pub struct LogFilter(Targets);

impl LogFilter {
    fn parse(value: Value<'_>) -> Result<Self, String> {
        let Self(mut targets) = Self::default();
        for item in value.items() {
            targets = match item.split_once('=') {
                Some((module, text)) => targets.with_target(module.trim().replace('-', "_"), level(text)?),
                None => targets.with_default(level(&item)?),
            };
        }
        Ok(Self(targets))
    }

    pub(super) fn install(&self) -> bool {
        tracing_subscriber::registry().with(StderrLayer).with(self.0.clone()).try_init().is_ok()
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
    write!(line, " {:>5} {}: ", event.metadata().level(), event.metadata().target())?;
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
