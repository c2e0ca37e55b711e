//! The lines of the log on standard error.

use std::fmt::Write as _;
use std::io::{self, Write as _};

use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;

/// The library's own layer keeps a thread-local buffer, and so panics in an exit handler, where jobs often finalize.
pub(super) struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut line, about) = (String::new(), event.metadata());
        let formatted = SystemTime
            .format_time(&mut Writer::new(&mut line))
            .and_then(|()| write!(line, " {:>5} {}: ", about.level(), about.target()))
            .and_then(|()| DefaultFields::new().format_fields(Writer::new(&mut line), event))
            .and_then(|()| writeln!(line));
        // With no standard error there is nobody to tell.
        let _ = formatted.map(|()| io::stderr().write_all(line.as_bytes()));
    }
}
