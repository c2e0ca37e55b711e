//! Makes Open MPI carry the job's variables to ranks on other hosts.
//!
//! Hydra (MPICH, Intel MPI) and Slurm carry the whole environment. Open MPI carries only `OMPI_*`, unless told more.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::process::Command;

use super::overrides::option_name;
use super::variables::Variables;
use crate::launcher::{Launcher, output_of};

/// What Open MPI 5 has PMIx collect. It is independent of `-x` and of the lists below.
const HARVEST: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const DEFAULT_HARVEST: &str = "OMPI_*,OPAL_*";
/// Open MPI 4's list for users. Its launcher refuses to combine this with `-x`, or with the next.
const USER_LIST: &str = "OMPI_MCA_mca_base_env_list";
/// Where Open MPI 4 keeps the `-x` lines of parameter files. This one does combine with `-x`.
const FILE_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
const USER_LIST_DELIMITER: &str = "OMPI_MCA_mca_base_env_list_delimiter";
const MCA_PREFIX: &str = "OMPI_MCA_";

/// Extends whichever lists the user already has, be it in `arguments`, the environment or a parameter file.
pub fn arrange(variables: &mut Variables, orte: Option<&Launcher>, arguments: &mut [OsString]) {
    let travellers = travellers(variables);
    let harvest = env::var(HARVEST).unwrap_or_else(|_| DEFAULT_HARVEST.to_owned());
    variables.insert(HARVEST, extended(&harvest, ",", travellers.keys()).into());

    // Given a bare name, Open MPI 4 mistakes a value with `=` in it for an assignment to another variable.
    let entry = |(name, value): (String, String)| if value.contains('=') { format!("{name}={value}") } else { name };
    let entries: Vec<_> = travellers.into_iter().map(entry).collect();

    let parameters = Parameters::read(orte, arguments);
    let delimiter = parameters.get(USER_LIST_DELIMITER).unwrap_or_else(|| ";".to_owned());
    if let Some(at) = mca_value(arguments, USER_LIST) {
        arguments[at] = extended(&arguments[at].to_string_lossy(), &delimiter, &entries).into();
    } else if let Some(list) = parameters.get(USER_LIST) {
        variables.insert(USER_LIST, extended(&list, &delimiter, &entries).into());
    } else {
        variables.insert(FILE_LIST, extended(&parameters.get(FILE_LIST).unwrap_or_default(), ";", &entries).into());
    }
}

/// The variables that Open MPI's ranks need and that it would leave behind.
fn travellers(variables: &Variables) -> BTreeMap<String, String> {
    let settings = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let ours = variables.iter().map(|(&name, value)| (name.to_owned(), value.clone()));
    // The lists reach command lines, which every user can read, and MPI has no use for the key.
    let settings = settings.filter(|(name, _)| name.starts_with("HAWSER_") && name != "HAWSER_KEY");
    let ours = ours
        .filter(|(name, _)| ["ASAN_", "FI_", "HAWSER_", "LD_", "MPI4PY_"].iter().any(|start| name.starts_with(start)));
    settings.chain(ours).map(|(name, value)| (name, value.to_string_lossy().into_owned())).collect()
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

/// Where `arguments` hold the value of `--mca PARAMETER VALUE`.
fn mca_value(arguments: &[OsString], variable: &str) -> Option<usize> {
    let sets_it = |words: &[OsString]| {
        matches!(words[0].to_str().and_then(option_name), Some("mca" | "gmca"))
            && words[1].to_str() == variable.strip_prefix(MCA_PREFIX)
    };
    arguments.windows(3).position(sets_it).map(|at| at + 2)
}

/// Open MPI 4's parameters as its launcher will see them.
struct Parameters {
    /// From `ompi_info`, which reads the same files as the launcher.
    listing: String,
}

impl Parameters {
    fn read(orte: Option<&Launcher>, arguments: &[OsString]) -> Self {
        let listing = orte.and_then(|launcher| {
            let mut query = Command::new(launcher.tool("ompi_info"));
            query.args(["--parsable", "--internal", "--level", "9", "--param", "mca", "base"]);
            // Loading the components takes a quarter of a second, and none is needed.
            query.env("OMPI_MCA_mca_base_component_path", "/dev/null");
            let tune = arguments.windows(2).find(|words| words[0].to_str().and_then(option_name) == Some("tune"));
            query.envs(tune.map(|words| ("OMPI_MCA_mca_base_envar_file_prefix", &words[1])));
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
