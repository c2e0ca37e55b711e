//! Launcher options beat the environment, so some would take a job off Hawser without a word.

use std::ffi::OsString;

use super::variables::REQUIRED;
use crate::error::Error;

/// Fails if the launcher's `arguments` undo a required variable.
pub fn refuse(arguments: &[OsString]) -> Result<(), Error> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    for at in 0..words.len() {
        let (name, value, len) = match (option_name(words[at]), &words[at + 1..]) {
            (Some("genvnone" | "envnone" | "genvlist" | "envlist"), _) => {
                return Err(Error::EnvironmentWithheld(words[at].to_owned()));
            }
            (Some("mca" | "gmca" | "omca"), &[name, value, ..]) => (format!("OMPI_MCA_{name}"), value, 3),
            (Some("x" | "genv" | "env"), &[first, ref rest @ ..]) => match (first.split_once('='), rest) {
                (Some((name, value)), _) => (name.to_owned(), value, 2),
                (None, &[value, ..]) if words[at] != "-x" => (first.to_owned(), value, 3),
                _ => continue,
            },
            _ => continue,
        };
        if REQUIRED.iter().any(|&(required, needed)| required == name && needed != value) {
            return Err(Error::Overridden(words[at..at + len].join(" ")));
        }
    }
    Ok(())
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
