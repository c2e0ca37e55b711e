//! Tells from the settings and the launcher's variables how a job is to meet.

use std::os::fd::RawFd;

use super::{Position, Result};
use crate::settings::{MeetingPlace, Settings};

const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const PMI: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];
/// The variables for a rank and a size. A launcher comes before those that it may itself run under.
const POSITION_VARIABLES: [[&str; 2]; 6] = [
    OPEN_MPI,
    PMI,
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["RANK", "WORLD_SIZE"],
    ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
    // Not SLURM_NTASKS, which a batch script has too.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// These show a launcher that does not say how many it started.
const UNSUPPORTED_LAUNCHERS: [&str; 4] = ["PMI_PORT", "PMI_FD", "PALS_RANKID", "ALPS_APP_PE"];
const REMEDY: &str = "set HAWSER_MEET to a shared folder or to host:port";

#[derive(Debug, PartialEq)]
pub(super) enum Method {
    Alone,
    Place(MeetingPlace, Position),
    Pmi(RawFd, Position),
    /// With the position that PMIx must confirm, if that is known.
    Pmix(Option<Position>),
}

/// The variables that a launcher sets.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.trim().is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let number: u32 = value.trim().parse().map_err(|_| format!("{name}={value:?} is no number"))?;
        Ok(Some(number as usize))
    }

    /// A variable without its partner is not parsed: `RANK` alone may mean anything.
    fn position(&self, [rank, size]: [&str; 2]) -> Result<Option<Position>> {
        if self.has(rank)
            && self.has(size)
            && let (Some(rank), Some(size)) = (self.number(rank)?, self.number(size)?)
        {
            return position(rank, size).map(Some);
        }
        Ok(None)
    }

    /// The position that the innermost launcher gave, and the variable that holds its size.
    fn innermost_position(&self) -> Result<Option<(Position, &'static str)>> {
        for [rank, size] in POSITION_VARIABLES {
            if let Some(position) = self.position([rank, size])? {
                return Ok(Some((position, size)));
            }
        }
        Ok(None)
    }
}

pub(super) fn choose(settings: &Settings, lookup: impl Fn(&str) -> Option<String>) -> Result<Method> {
    let variables = Variables(&lookup);
    if settings.meet.is_none() && settings.rank.is_none() && settings.size.is_none() {
        return through_launcher(&variables);
    }
    let position = match (settings.rank, settings.size) {
        (Some(rank), Some(size)) => position(rank, size)?,
        (None, Some(1)) => position(0, 1)?,
        (None, None) => variables.innermost_position()?.ok_or("HAWSER_MEET needs HAWSER_RANK and HAWSER_SIZE too")?.0,
        _ => return Err("set both HAWSER_RANK and HAWSER_SIZE, or neither".into()),
    };
    at_place(settings, position)
}

fn through_launcher(variables: &Variables<'_>) -> Result<Method> {
    let has_pmix = variables.has("PMIX_NAMESPACE");
    let open_mpi = variables.position(OPEN_MPI)?;
    if has_pmix && open_mpi.is_some() {
        return Ok(Method::Pmix(open_mpi));
    }
    if let (Some(descriptor), Some(position)) = (variables.number("PMI_FD")?, variables.position(PMI)?) {
        return Ok(Method::Pmi(descriptor.try_into().map_err(|_| "PMI_FD is no descriptor")?, position));
    }
    if has_pmix && !variables.has("PMI_PORT") {
        return Ok(Method::Pmix(None));
    }
    if let Some(name) = UNSUPPORTED_LAUNCHERS.into_iter().find(|name| variables.has(name)) {
        return Err(format!("{name} shows a launcher whose protocol Hawser does not speak: {REMEDY}"));
    }
    match variables.innermost_position()? {
        Some((Position { size: size @ 2.., .. }, name)) => {
            let or_slurm = if name.starts_with("SLURM") { "use `srun --mpi=pmix` or `--mpi=pmi2`, or " } else { "" };
            Err(format!("{name} is {size}, but the launcher offers neither PMIx nor PMI: {or_slurm}{REMEDY}"))
        }
        _ => Ok(Method::Alone),
    }
}

fn position(rank: usize, size: usize) -> Result<Position> {
    if rank >= size {
        return Err(format!("a job of {size} has no rank {rank}: ranks start at 0"));
    }
    Ok(Position { rank, size })
}

fn at_place(settings: &Settings, position: Position) -> Result<Method> {
    match &settings.meet {
        _ if position.size == 1 => Ok(Method::Alone),
        None => Err(format!("HAWSER_SIZE is {}, but the ranks have nowhere to meet: {REMEDY}", position.size)),
        Some(MeetingPlace::Host(..)) if settings.key.is_none() => Err(
            "meeting at host:port needs HAWSER_KEY: give every rank the same one, such as from `openssl rand -hex 16`"
                .into(),
        ),
        Some(place) => Ok(Method::Place(place.clone(), position)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(settings: &Settings, variables: &str) -> Result<Method> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        choose(settings, |name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn the_innermost_launcher_is_heard() {
        let (settings, position) = (Settings::default(), Position { rank: 1, size: 4 });
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_NAMESPACE=slurm";
        assert_eq!(under(&settings, slurm), Ok(Method::Pmix(None)));
        assert_eq!(under(&settings, &format!("{slurm} PMI_FD=5 PMI_RANK=1 PMI_SIZE=4")), Ok(Method::Pmi(5, position)));
        let open_mpi = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1 PMIX_NAMESPACE=7 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";
        assert_eq!(under(&settings, open_mpi), Ok(Method::Pmix(Some(position))));
    }

    #[test]
    fn a_batch_script_is_alone_and_one_of_several_never_is() {
        let settings = Settings::default();
        for alone in ["", "RANK=major", "SLURM_PROCID=0 SLURM_NTASKS=8", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"] {
            assert_eq!(under(&settings, alone), Ok(Method::Alone), "{alone}");
        }
        for [rank, size] in POSITION_VARIABLES {
            assert!(under(&settings, &format!("{rank}=0 {size}=2")).unwrap_err().contains(size));
        }
        assert!(under(&settings, "PMI_PORT=node0:4 PMI_ID=0").unwrap_err().contains("HAWSER_MEET"));
    }

    #[test]
    fn a_meeting_place_takes_its_position_from_the_settings_or_else_the_launcher() {
        let (mut settings, place) = (Settings::default(), MeetingPlace::Folder("/job".into()));
        let slurm = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3";
        settings.meet = Some(place.clone());
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_RANK"));
        assert_eq!(under(&settings, slurm), Ok(Method::Place(place.clone(), Position { rank: 2, size: 3 })));
        settings.rank = Some(1);
        settings.size = Some(2);
        assert_eq!(under(&settings, slurm), Ok(Method::Place(place, Position { rank: 1, size: 2 })));
        settings.meet = Some(MeetingPlace::Host("node0".into(), 7000));
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_KEY"));
        settings.meet = None;
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_MEET"));
        settings.rank = Some(2);
        assert!(under(&settings, "").unwrap_err().contains("no rank 2"));
    }
}
