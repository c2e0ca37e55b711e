//! Tells from the settings and the launcher's variables how a job is to meet.

use std::os::fd::RawFd;

use super::{Result, Seat};
use crate::{MeetingPlace, Settings};

const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const PMI: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];
/// The variables for a rank and a size. A launcher comes before those that it may itself run under.
const SEATS: [[&str; 2]; 6] = [
    OPEN_MPI,
    PMI,
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["RANK", "WORLD_SIZE"],
    ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
    // Not SLURM_NTASKS, which a batch script has too.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// These show a launcher that does not say how many it started.
const UNCOUNTED: [&str; 4] = ["PMI_PORT", "PMI_FD", "PALS_RANKID", "ALPS_APP_PE"];
const REMEDY: &str = "set HAWSER_MEET to a shared folder or to host:port";

#[derive(Debug, PartialEq)]
pub(super) enum Way {
    Alone,
    Place(MeetingPlace, Seat),
    Pmi(RawFd, Seat),
    /// With the seat that PMIx must confirm, if that is known.
    Pmix(Option<Seat>),
}

pub(super) fn choose(settings: &Settings, lookup: impl Fn(&str) -> Option<String>) -> Result<Way> {
    let lookup = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
    let number = |name: &str| {
        let parse = |value: String| value.trim().parse::<u32>().map_err(|_| format!("{name}={value:?} is no number"));
        lookup(name).map(parse).transpose().map(|number| number.map(|number| number as usize))
    };
    let seat_in = |[rank, size]: [&str; 2]| match (lookup(size), lookup(rank)) {
        (Some(_), Some(_)) => number(rank)?.zip(number(size)?).map(|(rank, size)| seat(rank, size)).transpose(),
        _ => Ok(None),
    };
    let launched = || {
        let named = |names: [&'static str; 2]| Some(seat_in(names).transpose()?.map(|seat| (names[1], seat)));
        SEATS.into_iter().find_map(named).transpose()
    };

    if settings.meet.is_some() || settings.rank.is_some() || settings.size.is_some() {
        let seat = match (settings.rank, settings.size) {
            (Some(rank), Some(size)) => seat(rank, size)?,
            (None, Some(1)) => seat(0, 1)?,
            (None, None) => launched()?.ok_or("HAWSER_MEET needs HAWSER_RANK and HAWSER_SIZE too")?.1,
            _ => return Err("set both HAWSER_RANK and HAWSER_SIZE, or neither".into()),
        };
        return at_place(settings, seat);
    }

    let (has_pmix, open_mpi) = (lookup("PMIX_NAMESPACE").is_some(), seat_in(OPEN_MPI)?);
    if has_pmix && open_mpi.is_some() {
        return Ok(Way::Pmix(open_mpi));
    }
    if let (Some(descriptor), Some(seat)) = (number("PMI_FD")?, seat_in(PMI)?) {
        return Ok(Way::Pmi(descriptor.try_into().map_err(|_| "PMI_FD is no descriptor")?, seat));
    }
    if has_pmix && lookup("PMI_PORT").is_none() {
        return Ok(Way::Pmix(None));
    }
    if let Some(name) = UNCOUNTED.into_iter().find(|name| lookup(name).is_some()) {
        return Err(format!("{name} shows a launcher whose protocol Hawser does not speak: {REMEDY}"));
    }
    match launched()? {
        Some((name, Seat { size: size @ 2.., .. })) => {
            let or_slurm = if name.starts_with("SLURM") { "use `srun --mpi=pmix` or `--mpi=pmi2`, or " } else { "" };
            Err(format!("{name} is {size}, but the launcher offers neither PMIx nor PMI: {or_slurm}{REMEDY}"))
        }
        _ => Ok(Way::Alone),
    }
}

fn seat(rank: usize, size: usize) -> Result<Seat> {
    (rank < size).then_some(Seat { rank, size }).ok_or(format!("a job of {size} has no rank {rank}: ranks start at 0"))
}

fn at_place(settings: &Settings, seat: Seat) -> Result<Way> {
    match &settings.meet {
        _ if seat.size == 1 => Ok(Way::Alone),
        None => Err(format!("HAWSER_SIZE is {}, but the ranks have nowhere to meet: {REMEDY}", seat.size)),
        Some(MeetingPlace::Host(..)) if settings.key.is_none() => Err(
            "meeting at host:port needs HAWSER_KEY: give every rank the same one, such as from `openssl rand -hex 16`"
                .into(),
        ),
        Some(place) => Ok(Way::Place(place.clone(), seat)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(settings: &Settings, variables: &str) -> Result<Way> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        choose(settings, |name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn the_innermost_launcher_is_heard() {
        let (settings, seat) = (Settings::default(), Seat { rank: 1, size: 4 });
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_NAMESPACE=slurm";
        assert_eq!(under(&settings, slurm), Ok(Way::Pmix(None)));
        assert_eq!(under(&settings, &format!("{slurm} PMI_FD=5 PMI_RANK=1 PMI_SIZE=4")), Ok(Way::Pmi(5, seat)));
        let open_mpi = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1 PMIX_NAMESPACE=7 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";
        assert_eq!(under(&settings, open_mpi), Ok(Way::Pmix(Some(seat))));
    }

    #[test]
    fn a_batch_script_is_alone_and_one_of_several_never_is() {
        let settings = Settings::default();
        for alone in ["", "RANK=major", "SLURM_PROCID=0 SLURM_NTASKS=8", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"] {
            assert_eq!(under(&settings, alone), Ok(Way::Alone), "{alone}");
        }
        for [rank, size] in SEATS {
            assert!(under(&settings, &format!("{rank}=0 {size}=2")).unwrap_err().contains(size));
        }
        assert!(under(&settings, "PMI_PORT=node0:4 PMI_ID=0").unwrap_err().contains("HAWSER_MEET"));
    }

    #[test]
    fn a_meeting_place_takes_its_seat_from_the_settings_or_else_the_launcher() {
        let (mut settings, place) = (Settings::default(), MeetingPlace::Folder("/job".into()));
        let slurm = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3";
        settings.meet = Some(place.clone());
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_RANK"));
        assert_eq!(under(&settings, slurm), Ok(Way::Place(place.clone(), Seat { rank: 2, size: 3 })));
        (settings.rank, settings.size) = (Some(1), Some(2));
        assert_eq!(under(&settings, slurm), Ok(Way::Place(place, Seat { rank: 1, size: 2 })));
        settings.meet = Some(MeetingPlace::Host("node0".into(), 7000));
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_KEY"));
        settings.meet = None;
        assert!(under(&settings, "").unwrap_err().contains("HAWSER_MEET"));
        settings.rank = Some(2);
        assert!(under(&settings, "").unwrap_err().contains("no rank 2"));
    }
}
