//! The MPI libraries that the tests know, and how to build for each.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::SystemTime;
use std::{env, fs};

use test_support::{SOURCE, succeed, within};

use crate::job::DEADLINE_SECONDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mpi {
    /// Debian's.
    OpenMpi4,
    /// Debian's, which has no libfabric.
    Mpich4,
    OpenMpi5,
    Mpich5,
    Intel,
    /// MPICH 5 through `libmpi_abi`.
    StandardAbi,
}

impl Mpi {
    /// The flags that pick each of its Fortran bindings in a test program.
    pub fn fortran_bindings(self) -> &'static [&'static str] {
        match self {
            Self::OpenMpi4 | Self::Mpich4 => &["-DMPIF_H", "-DUSE_MPI", "-DUSE_MPI_F08"],
            // Their modules need the gfortran that built them, and Intel's wrapper from PyPI does not find its own.
            Self::OpenMpi5 | Self::Mpich5 | Self::Intel => &["-DMPIF_H"],
            Self::StandardAbi => &[],
        }
    }

    /// Debian's two, or those that `TEST_MPIS` names. `scripts/race setup` installs the others.
    pub fn chosen() -> Vec<Self> {
        let named = |name: &str| match name.trim() {
            "ompi4" => Self::OpenMpi4,
            "mpich4" => Self::Mpich4,
            "ompi5" => Self::OpenMpi5,
            "mpich5" => Self::Mpich5,
            "impi" => Self::Intel,
            "abi" => Self::StandardAbi,
            other => panic!("TEST_MPIS names {other:?}, which is not ompi4, mpich4, ompi5, mpich5, impi or abi"),
        };
        env::var("TEST_MPIS").unwrap_or_else(|_| "ompi4,mpich4".into()).split(',').map(named).collect()
    }

    pub fn is_open_mpi(self) -> bool {
        matches!(self, Self::OpenMpi4 | Self::OpenMpi5)
    }

    /// Where it is installed, unless it is the system's.
    fn root(self) -> Option<PathBuf> {
        let folder = match self {
            Self::OpenMpi4 | Self::Mpich4 => return None,
            Self::OpenMpi5 => "ompi5",
            Self::Mpich5 | Self::StandardAbi => "mpich",
            Self::Intel => "impi",
        };
        let cache = env::var_os("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache"), Into::into);
        Some(cache.join("hawser-race").join(folder))
    }

    /// Its `mpiexec` or `mpicc`, say. Debian's suffixed names reach an MPI even where another is the default.
    pub fn tool(self, name: &str) -> PathBuf {
        match self.root() {
            Some(root) if self == Self::StandardAbi && name != "mpiexec" => root.join(format!("bin/{name}_abi")),
            Some(root) => root.join("bin").join(name),
            None if self.is_open_mpi() => which::which(format!("{name}.openmpi")).unwrap_or_else(|_| name.into()),
            None => format!("{name}.mpich").into(),
        }
    }

    /// Gives `command` the environment that this MPI's tools and programs need.
    pub fn prepare(self, command: &mut Command) {
        if let (Self::Intel, Some(root)) = (self, self.root()) {
            let libraries = root.join("lib");
            command.env("LD_LIBRARY_PATH", &libraries).env("FI_PROVIDER_PATH", libraries).env("I_MPI_ROOT", root);
            command.env("I_MPI_PIN", "0");
        }
        // conda-forge's wrappers name compilers of their own.
        for (language, compiler) in [("CC", "gcc"), ("CXX", "g++"), ("FC", "gfortran")] {
            command.env(format!("OMPI_{language}"), compiler).env(format!("MPICH_{language}"), compiler);
        }
    }

    /// Builds a file, or a folder of C files, named by its path in the checkout. Tests share the result.
    ///
    /// It is not optimised, which would take longer than most jobs.
    pub fn compile(self, source: &str, options: &[&str]) -> PathBuf {
        static BUILT: LazyLock<Mutex<HashMap<PathBuf, Arc<OnceLock<()>>>>> = LazyLock::new(Mutex::default);
        let name = format!("{self:?}-{source}{}", options.concat()).replace(['/', '.'], "-");
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let once = Arc::clone(BUILT.lock().unwrap().entry(program.clone()).or_default());
        once.get_or_init(|| {
            let source = Path::new(SOURCE).join(source);
            // An emulated guest takes seconds for each file, and the host's tests have built most programs already.
            let inputs = [source.clone(), Path::new(SOURCE).join("tests/mpi"), env::current_exe().unwrap()];
            if inputs.iter().any(|input| last_change(input) >= last_change(&program)) {
                self.compile_to(&source, options, &program);
            }
        });
        program
    }

    fn compile_to(self, source: &Path, options: &[&str], program: &Path) {
        let (tool, warnings) = match source.extension().and_then(|extension| extension.to_str()) {
            Some("F90") => ("mpif90", &[][..]),
            Some("cpp") => ("mpicxx", &[][..]),
            // GCC takes MPICH's `MPI_STATUSES_IGNORE` for an array that is too short.
            _ => ("mpicc", &["-Wall", "-Wextra", "-Werror", "-Wno-stringop-overflow"][..]),
        };
        let mut compiler = within(DEADLINE_SECONDS, self.tool(tool));
        self.prepare(&mut compiler);
        compiler.args(warnings).args(["-g", "-pthread"]).args(options);
        if let Ok(entries) = fs::read_dir(source) {
            let files = entries.map(|entry| entry.unwrap().path());
            compiler.args(files.filter(|file| file.extension() == Some("c".as_ref())));
        } else {
            compiler.arg(source);
        }
        compiler.args(self.root().map(|root| format!("-Wl,--disable-new-dtags,-rpath,{}/lib", root.display())));
        succeed(compiler.args(["-lm", "-ldl", "-o"]).arg(program));
    }
}

/// Of a file, or of any in a folder. `None` if there is no such file.
fn last_change(path: &Path) -> Option<SystemTime> {
    let within = fs::read_dir(path).into_iter().flatten().map(|entry| last_change(&entry.unwrap().path()));
    within.fold(fs::metadata(path).and_then(|file| file.modified()).ok(), Ord::max)
}
