//! Makes the launcher carry the job's variables to ranks on other hosts.
//!
//! Hydra (MPICH, Intel MPI) and Slurm carry the whole environment, unless told less. Open MPI carries only
//! `OMPI_*`, unless told more.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::process::Command;

use super::Variables;
use super::command_line::CommandLine;
use crate::launcher::{Launcher, output_of};

/// What Open MPI 5 has PMIx collect. It is independent of `-x` and of the lists below.
const HARVEST: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const DEFAULT_HARVEST: &str = "OMPI_*,OPAL_*";
/// Open MPI 4's list for users. Its launcher refuses to combine this with `-x`, or with the next.
const USER_LIST: &str = "OMPI_MCA_mca_base_env_list";
/// Where Open MPI 4 keeps the `-x` lines of parameter files. This one does combine with `-x`.
const FILE_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
const USER_LIST_DELIMITER: &str = "OMPI_MCA_mca_base_env_list_delimiter";
const TUNING_FILE: &str = "OMPI_MCA_mca_base_envar_file_prefix";
const MCA_PREFIX: &str = "OMPI_MCA_";
/// Hydra's options that hold back the environment. What `-genv` names still goes.
const WITHHOLDING: [&str; 4] = ["genvnone", "envnone", "genvlist", "envlist"];

pub fn arrange(variables: &mut Variables, orte: Option<&Launcher>, command: &mut CommandLine) {
    let travellers = travellers(variables);
    if command.options().iter().any(|option| WITHHOLDING.contains(&option.name.as_str())) {
        let given = command.assignments();
        for (name, value) in &travellers {
            if given.iter().all(|given| given.name != *name) {
                command.add_option(["-genv".into(), name.into(), value.clone()]);
            }
        }
    }
    extend_open_mpis_lists(variables, &travellers, orte, command);
}

/// Hawser's variables, and the user's settings for it.
fn travellers(variables: &Variables) -> BTreeMap<String, OsString> {
    let environment = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    // The lists reach command lines, which every user can read, and MPI has no use for the key.
    let settings = environment.filter(|(name, _)| name.starts_with("HAWSER_") && name != "HAWSER_KEY");
    let ours = variables.iter().filter(|(name, _)| !name.starts_with(MCA_PREFIX));
    settings.chain(ours.map(|(&name, value)| (name.to_owned(), value.clone()))).collect()
}

/// Extends whichever lists the user already has, be it in `command`, the environment or a parameter file.
fn extend_open_mpis_lists(
    variables: &mut Variables,
    travellers: &BTreeMap<String, OsString>,
    orte: Option<&Launcher>,
    command: &mut CommandLine,
) {
    let harvest = env::var(HARVEST).unwrap_or_else(|_| DEFAULT_HARVEST.to_owned());
    variables.insert(HARVEST, extended(&harvest, ",", travellers.keys()).into());

    // Given a bare name, Open MPI 4 mistakes a value with `=` in it for an assignment to another variable.
    let entry = |(name, value): (&String, &OsString)| match value.to_string_lossy() {
        value if value.contains('=') => format!("{name}={value}"),
        _ => name.clone(),
    };
    let entries: Vec<_> = travellers.iter().map(entry).collect();

    let parameters = Parameters::read(orte, command);
    let delimiter = parameters.get(USER_LIST_DELIMITER).unwrap_or_else(|| ";".to_owned());
    if let Some(given) = command.assignments().iter().find(|given| given.name == USER_LIST) {
        command.reassign(given, extended(&given.value, &delimiter, &entries).as_ref());
    } else if let Some(list) = parameters.get(USER_LIST) {
        variables.insert(USER_LIST, extended(&list, &delimiter, &entries).into());
    } else {
        variables.insert(FILE_LIST, extended(&parameters.get(FILE_LIST).unwrap_or_default(), ";", &entries).into());
    }
}

/// `list`, then those `entries` that it lacks.
fn extended<'a>(list: &'a str, delimiter: &str, entries: impl IntoIterator<Item = &'a String>) -> String {
    let name_of = |entry: &'a str| entry.split('=').next();
    let mut all: Vec<_> = list.split(delimiter).filter(|entry| !entry.is_empty()).collect();
    for entry in entries {
        if all.iter().all(|present| name_of(present) != name_of(entry)) {
            all.push(entry);
        }
    }
    all.join(delimiter)
}

/// Open MPI 4's parameters as its launcher will see them.
struct Parameters {
    /// From `ompi_info`, which reads the same files as the launcher.
    listing: String,
}

impl Parameters {
    fn read(orte: Option<&Launcher>, command: &CommandLine) -> Self {
        let listing = orte.and_then(|launcher| {
            let mut query = Command::new(launcher.tool("ompi_info"));
            query.args(["--parsable", "--internal", "--level", "9", "--param", "mca", "base"]);
            // Loading the components takes a quarter of a second, and none is needed.
            query.env("OMPI_MCA_mca_base_component_path", "/dev/null");
            let tune = command.options().into_iter().find(|option| option.name == "tune");
            query.envs(tune.iter().flat_map(|tune| &tune.values).map(|file| (TUNING_FILE, file)));
            output_of(&mut query)
        });
        Self { listing: listing.unwrap_or_default() }
    }

    fn get(&self, variable: &str) -> Option<String> {
        env::var(variable).ok().or_else(|| {
            let key = format!("mca:mca:base:param:{}:value:", variable.strip_prefix(MCA_PREFIX)?);
            let value = self.listing.lines().find_map(|line| line.strip_prefix(&key))?;
            // A value with a colon in it comes quoted.
            let unquoted = value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value);
            (!unquoted.is_empty()).then(|| unquoted.to_owned())
        })
    }
}
