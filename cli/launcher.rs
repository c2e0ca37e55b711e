//! Finds MPI launchers and asks which MPI each belongs to.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Serialize;

/// The suffixed names are those under which Debian installs several MPIs side by side.
const NAMES: [&str; 9] = [
    "mpiexec",
    "mpirun",
    "mpiexec.openmpi",
    "mpirun.openmpi",
    "orterun",
    "mpiexec.mpich",
    "mpirun.mpich",
    "mpiexec.hydra",
    "prterun",
];

/// An `mpiexec`, under any of its names.
#[derive(Clone)]
pub struct Launcher {
    path: PathBuf,
    /// Where the links lead: its name tells the MPI, and that MPI's tools lie beside it.
    target: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Mpi {
    #[serde(rename = "Open MPI")]
    Open,
    #[serde(rename = "MPICH")]
    Mpich,
    #[serde(rename = "Intel MPI")]
    Intel,
}

impl Mpi {
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
        }
    }
}

impl Launcher {
    /// The launcher that the shell would start for `program`, if that names one.
    pub fn named(program: &OsStr) -> Option<Self> {
        let name = Path::new(program).file_name()?.to_str()?;
        NAMES.contains(&name).then(|| which::which(program).ok()).flatten().and_then(Self::at)
    }

    /// Every launcher on `PATH`, the default one first. One MPI can have several.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().flat_map(which::which_all).flatten().filter_map(Self::at)
    }

    fn at(path: PathBuf) -> Option<Self> {
        Some(Self { target: path.canonicalize().ok()?, path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A program of the same MPI.
    pub fn tool(&self, name: &str) -> PathBuf {
        self.target.with_file_name(name)
    }

    /// Whether this is the launcher of Open MPI 4 and earlier.
    pub fn is_orte(&self) -> bool {
        self.target.ends_with("orterun")
    }

    /// Whether this launcher came with an MPICH on the ch3 device. Unlike [`Self::has_libfabric`], it is quick.
    pub fn is_mpich_ch3(&self) -> bool {
        self.target.ends_with("mpiexec.hydra") && self.banner().is_some_and(|text| text.contains("--with-device=ch3"))
    }

    fn banner(&self) -> Option<String> {
        output_of(Command::new(&self.path).arg("--version"))
    }

    /// The MPI and its version.
    pub fn identify(&self) -> Option<(Mpi, String)> {
        let banner = self.banner()?;
        let marks =
            [("Intel(R) MPI", Mpi::Intel), ("HYDRA", Mpi::Mpich), ("Open MPI", Mpi::Open), ("OpenRTE", Mpi::Open)];
        let (_, mpi) = marks.into_iter().find(|(mark, _)| banner.contains(mark))?;
        let version = banner.split_whitespace().find(|word| word.starts_with(|first: char| first.is_ascii_digit()))?;
        Some((mpi, version.to_owned()))
    }

    /// Whether `mpi` can send its messages through libfabric; `None` if the tool that would say is absent.
    pub fn has_libfabric(&self, mpi: Mpi) -> Option<bool> {
        Some(match mpi {
            Mpi::Open => output_of(Command::new(self.tool("ompi_info")).arg("--parsable"))?.contains("mca:mtl:ofi:"),
            Mpi::Mpich => output_of(Command::new(self.tool("mpichversion")).arg("-d"))?.contains("ofi"),
            Mpi::Intel => true,
        })
    }
}

/// What `command` prints, if it runs and succeeds.
pub fn output_of(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
