//! Launcher options beat the environment, so some would take a job off Hawser without a word.

use std::ffi::OsString;
use std::ops::Range;

use super::variables::REQUIRED;
use crate::error::Error;

/// A variable that a launcher's option gives the ranks.
pub struct Assignment {
    pub name: String,
    /// It ends the option's last word.
    pub value: String,
    pub words: Range<usize>,
}

pub fn assignments(arguments: &[OsString]) -> impl Iterator<Item = Assignment> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    (0..words.len()).filter_map(move |at| {
        let (name, value, len) = match (option_name(words[at])?, &words[at + 1..]) {
            ("mca" | "gmca" | "omca", &[name, value, ..]) => (format!("OMPI_MCA_{name}"), value, 3),
            ("x" | "genv" | "env", &[first, ref rest @ ..]) => match (first.split_once('='), rest) {
                (Some((name, value)), _) => (name.to_owned(), value, 2),
                (None, &[value, ..]) if words[at] != "-x" => (first.to_owned(), value, 3),
                _ => return None,
            },
            _ => return None,
        };
        Some(Assignment { name, value: value.to_owned(), words: at..at + len })
    })
}

/// Fails if the launcher's `arguments` undo a required variable.
pub fn refuse(arguments: &[OsString]) -> Result<(), Error> {
    let withholds = |word: &&str| matches!(option_name(word), Some("genvnone" | "envnone" | "genvlist" | "envlist"));
    if let Some(option) = arguments.iter().filter_map(|word| word.to_str()).find(withholds) {
        return Err(Error::EnvironmentWithheld(option.to_owned()));
    }
    let undoes =
        |given: &Assignment| REQUIRED.iter().any(|&(name, needed)| name == given.name && needed != given.value);
    let Some(given) = assignments(arguments).find(undoes) else { return Ok(()) };
    Err(Error::Overridden(arguments[given.words].join(" ".as_ref()).to_string_lossy().into_owned()))
}

/// Launchers take their options with one dash or two.
pub fn option_name(word: &str) -> Option<&str> {
    word.strip_prefix("--").or(word.strip_prefix('-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(arguments: &str) -> Result<(), String> {
        refuse(&arguments.split(' ').map(OsString::from).collect::<Vec<_>>()).map_err(|error| error.to_string())
    }

    #[test]
    fn an_option_that_picks_another_transport_is_named() {
        for option in
            ["--mca pml ob1", "-x FI_PROVIDER=tcp", "-genv I_MPI_FABRICS shm", "-env FI_PROVIDER=shm", "-genvnone"]
        {
            assert!(verdict(&format!("-n 2 {option} ./app")).unwrap_err().starts_with(&format!("`{option}`")));
        }
    }

    #[test]
    fn other_options_pass() {
        for arguments in
            ["--mca pml cm ./app", "--mca btl self ./app", "-x FI_PROVIDER ./app", "-genv A 1", "--mca pml"]
        {
            assert_eq!(verdict(arguments), Ok(()));
        }
    }
}
