//! The command that starts the job. Only its launcher's options are read or changed, never a program's arguments.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::Path;

use crate::launcher::Launcher;

/// Commands whose arguments end in another command, which may be the launcher.
const WRAPPERS: [&str; 11] =
    ["chrt", "env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf", "taskset", "time", "timeout"];

/// The options of Open MPI's launchers and of Hydra that take one value. The value of an option that is missing here
/// passes for the program, which merely ends the reading early.
const WITH_VALUE: &str = "H N am app bind-to binding bootstrap bootstrap-exec c configfile cpu-list cpu-set \
    cpus-per-proc cpus-per-rank default-hostfile demux display envexcl envlist errfile-pattern f genvexcl genvlist \
    host hostfile hosts iface launcher launcher-exec localhost machine machinefile map-by membind n np npernode \
    npersocket outfile-pattern output output-filename path perhost ppn prefix prepend-pattern rank-by rankfile rf rmk \
    runtime-options stdin timeout tune usize wd wdir x";

pub struct CommandLine {
    words: Vec<OsString>,
    /// With its place among the words.
    launcher: Option<(usize, Launcher)>,
}

/// One of the launcher's options.
pub struct LauncherOption {
    /// Without its dashes.
    pub name: String,
    pub values: Vec<String>,
    words: Range<usize>,
}

/// A variable that an option gives the ranks. It beats the environment.
pub struct Assignment {
    pub name: String,
    pub value: String,
    words: Range<usize>,
}

impl CommandLine {
    pub fn new(words: Vec<OsString>) -> Self {
        let is_wrapper = |word: &OsString| WRAPPERS.iter().any(|wrapper| Path::new(word).ends_with(wrapper));
        let candidates = if words.first().is_some_and(is_wrapper) { words.len() } else { 1 };
        let launcher =
            words.iter().take(candidates).enumerate().find_map(|(at, word)| Some((at, Launcher::named(word)?)));
        Self { words, launcher }
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    pub fn launcher(&self) -> Option<&Launcher> {
        self.launcher.as_ref().map(|(_, launcher)| launcher)
    }

    pub fn options(&self) -> Vec<LauncherOption> {
        self.launcher.as_ref().map_or_else(Vec::new, |(at, _)| options_from(&self.words, at + 1))
    }

    pub fn assignments(&self) -> Vec<Assignment> {
        self.options().into_iter().filter_map(LauncherOption::into_assignment).collect()
    }

    /// The option that makes `assignment`, as it was typed.
    pub fn quote(&self, assignment: &Assignment) -> String {
        self.words[assignment.words.clone()].join(" ".as_ref()).to_string_lossy().into_owned()
    }

    pub fn reassign(&mut self, assignment: &Assignment, value: &OsStr) {
        let word = &mut self.words[assignment.words.end - 1];
        let text = word.to_string_lossy();
        let mut changed = OsString::from(text.strip_suffix(&assignment.value).unwrap_or_default());
        changed.push(value);
        *word = changed;
    }

    /// Gives the launcher another option, ahead of the user's.
    pub fn add_option(&mut self, words: impl IntoIterator<Item = OsString>) {
        if let Some((at, _)) = self.launcher {
            self.words.splice(at + 1..at + 1, words);
        }
    }
}

impl LauncherOption {
    fn into_assignment(self) -> Option<Assignment> {
        let (name, value) = match (self.name.as_str(), &self.values[..]) {
            ("mca" | "gmca" | "omca", [name, value]) => (format!("OMPI_MCA_{name}"), value.clone()),
            ("genv" | "env", [name, value]) => (name.clone(), value.clone()),
            ("genv" | "env" | "x", [both]) => both.split_once('=').map(|(name, value)| (name.into(), value.into()))?,
            _ => return None,
        };
        Some(Assignment { name, value, words: self.words })
    }
}

/// The launcher's arguments start at `start`, and are `OPTION... PROGRAM ARGUMENT...`, repeated after each `:`.
fn options_from(words: &[OsString], start: usize) -> Vec<LauncherOption> {
    // A word that is not text can be no option's name, and is not changed.
    let words: Vec<_> = words.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let mut options = Vec::new();
    let mut at = start;
    while at < words.len() {
        // Launchers take their options with one dash or two.
        let name = words[at].strip_prefix("--").or(words[at].strip_prefix('-')).filter(|name| !name.is_empty());
        let Some(name) = name else {
            let Some(colon) = words[at..].iter().position(|word| *word == ":") else { break };
            at += colon + 1;
            continue;
        };
        let count = match name {
            "genv" | "env" if words.get(at + 1).is_some_and(|word| word.contains('=')) => 1,
            "genv" | "env" | "mca" | "gmca" | "omca" | "pmixmca" | "gpmixmca" | "prtemca" => 2,
            _ => usize::from(WITH_VALUE.split(' ').any(|known| known == name)),
        };
        let end = words.len().min(at + 1 + count);
        let values = words[at + 1..end].iter().map(|&value| value.to_owned()).collect();
        options.push(LauncherOption { name: name.to_owned(), values, words: at..end });
        at = end;
    }
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(arguments: &str) -> Vec<String> {
        let words: Vec<_> = arguments.split(' ').map(OsString::from).collect();
        let assignments = options_from(&words, 0).into_iter().filter_map(LauncherOption::into_assignment);
        assignments.map(|given| format!("{}={}", given.name, given.value)).collect()
    }

    #[test]
    fn every_way_to_assign_is_read() {
        assert_eq!(
            assigned("-n 2 --oversubscribe --mca pml ob1 -x A=b=c -x B -genv C d -env D=e --map-by=core -x E= ./app"),
            ["OMPI_MCA_pml=ob1", "A=b=c", "C=d", "D=e", "E="]
        );
    }

    #[test]
    fn a_programs_arguments_are_not_read() {
        assert_eq!(assigned("-x A=1 ./app -x B=2 --mca pml ob1 : -n 1 -env C 3 app -genv D 4"), ["A=1", "C=3"]);
        for arguments in ["-- -app -x A=1", "--unknown value app -x A=1", "--mca pml", "-genv"] {
            assert!(assigned(arguments).is_empty(), "{arguments}");
        }
    }
}
