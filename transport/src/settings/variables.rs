//! The variables of jobs and MPI.

use std::path::Path;

use dapl_core::Secret;
use dapl_core::settings::variable::{Variable, or_auto};
use hawser_diagnosis::report::Format;

use super::{DEADLOCK_TIME, JOIN_TIMEOUT, MeetingPlace, Settings};

const MAX_RANKS: usize = 1 << 24;

pub(super) const VARIABLES: &[Variable<Settings>] = &[
    Variable {
        name: "HAWSER_CONNECT",
        about: "When a job's ranks connect: lazy, on first use, or all, at the start",
        set: |settings, value| {
            settings.connect_all = match value.word()?.as_deref() {
                None | Some("lazy") => false,
                Some("all") => true,
                Some(_) => return Err("use lazy or all".into()),
            };
            Ok(())
        },
        show: |settings| if settings.connect_all { "all" } else { "lazy" }.into(),
    },
    Variable {
        name: "HAWSER_MEET",
        about: "Where ranks meet without a launcher's help: a shared folder, or rank 0's host:port",
        set: |settings, value| {
            settings.meet = MeetingPlace::parse(value.verbatim())?;
            Ok(())
        },
        show: |settings| or_auto(settings.meet.as_ref()),
    },
    Variable {
        name: "HAWSER_RANK",
        about: "This process's rank at the meeting place, from 0",
        set: |settings, value| {
            settings.rank = value.number(0..=MAX_RANKS - 1)?;
            Ok(())
        },
        show: |settings| or_auto(settings.rank),
    },
    Variable {
        name: "HAWSER_SIZE",
        about: "How many ranks meet there",
        set: |settings, value| {
            settings.size = value.number(1..=MAX_RANKS)?;
            Ok(())
        },
        show: |settings| or_auto(settings.size),
    },
    Variable {
        name: "HAWSER_KEY",
        about: "The secret of the ranks that meet there; host:port needs one",
        // It accepts anything, since an error would show the value.
        set: |settings, value| {
            let key = value.verbatim().trim();
            settings.key = if key.eq_ignore_ascii_case("none") { None } else { Some(Secret::from_key(key.as_bytes())) };
            Ok(())
        },
        show: |settings| if settings.key.is_some() { "(hidden)" } else { "none" }.into(),
    },
    Variable {
        name: "HAWSER_JOIN_TIMEOUT",
        about: "The seconds that a rank waits for the others to join",
        set: |settings, value| {
            settings.join_timeout = value.seconds(1..=86_400)?.unwrap_or(JOIN_TIMEOUT);
            Ok(())
        },
        show: |settings| settings.join_timeout.as_secs().to_string(),
    },
    Variable {
        name: "HAWSER_COLLECTIVES",
        about: "Whether Hawser carries MPI's collectives: auto, off, or on to use Hawser even if MPI takes GPU buffers",
        set: |settings, value| {
            settings.collectives = value.switch()?;
            Ok(())
        },
        show: |settings| or_auto(settings.collectives.map(on_or_off)),
    },
    Variable {
        name: "HAWSER_REPORT",
        about: "Whether an MPI job ends with a report of where its time went: off, on, or a .json or .html file",
        set: |settings, value| {
            let file = Path::new(value.verbatim().trim());
            settings.report_file = Format::of(file).map(|_| file.into());
            let switch = || value.switch().map_err(|_| "use on, off, or a file that ends in .json or .html");
            settings.report = settings.report_file.is_some() || switch()?.unwrap_or(false);
            Ok(())
        },
        show: |settings| match &settings.report_file {
            Some(file) => file.display().to_string(),
            None => on_or_off(settings.report).into(),
        },
    },
    Variable {
        name: "HAWSER_DEADLOCK_TIME",
        about: "The seconds that every rank of an MPI job must be blocked before it explains its deadlock, or off",
        set: |settings, value| {
            settings.deadlock_time = match value.switch() {
                Ok(Some(false)) => None,
                _ => Some(value.seconds(1..=86_400).map_err(|advice| advice + ", or off")?.unwrap_or(DEADLOCK_TIME)),
            };
            Ok(())
        },
        show: |settings| settings.deadlock_time.map_or("off".into(), |time| time.as_secs().to_string()),
    },
    Variable {
        name: "HAWSER_ON_DEADLOCK",
        about: "What the job does once it has explained: wait, or abort",
        set: |settings, value| {
            settings.aborts_on_deadlock = match value.word()?.as_deref() {
                None | Some("wait") => false,
                Some("abort") => true,
                Some(_) => return Err("use wait or abort".into()),
            };
            Ok(())
        },
        show: |settings| if settings.aborts_on_deadlock { "abort" } else { "wait" }.into(),
    },
];

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}
