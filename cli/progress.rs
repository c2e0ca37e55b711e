//! Progress on standard error, if that is a terminal. It has no colour, and leaves no trace.

use std::io::{self, Write};
use std::time::Duration;

use hawser_transport::{Job, Settings};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::Error;

/// It is drawn only when it moves, so no thread disturbs a measurement.
pub fn bar(task: impl Into<String>, steps: usize) -> ProgressBar {
    let bar = styled(ProgressBar::new(steps as u64), "{msg} [{bar:30}] {pos}/{len}").with_message(task.into());
    bar.tick();
    bar
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Joins the job, and shows the wait for the other ranks.
pub fn join(settings: &Settings) -> Result<Job, Error> {
    let waiting = styled(ProgressBar::new_spinner(), "Waiting for the other ranks: {elapsed}");
    if !waiting.is_hidden() {
        waiting.enable_steady_tick(Duration::from_millis(500));
    }
    Ok(Job::with_settings(settings)?)
}

/// Writes a line above `bar`, and moves that on.
pub fn print_step(bar: &ProgressBar, out: &mut impl Write, line: &str) -> io::Result<()> {
    bar.suspend(|| writeln!(out, "{line}"))?;
    bar.inc(1);
    Ok(())
}

/// Standard output for a rank that others depend on, and that must therefore carry on when its reader has gone.
pub struct Regardless;

impl Write for Regardless {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Unlike `write`, this keeps a line whole.
        match io::stdout().write_all(bytes).map(|()| bytes.len()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            outcome => outcome,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
