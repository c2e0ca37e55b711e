//! Finds the libfabric provider that was installed with this command.

use std::env;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_NOW};

use crate::error::Error;

/// The provider in its place in an installed tree.
pub struct Provider {
    directory: PathBuf,
}

impl Provider {
    /// Looks relative to the running executable, so that the tree works wherever it is moved.
    pub fn locate() -> Result<Self, Error> {
        let provider = Self::locate_library()?;
        try_loading(&provider.library(), "fi_prov_ini").map_err(Error::BadProvider)?;
        Ok(provider)
    }

    /// As [`locate`](Self::locate), but the library may have been built without the provider.
    pub fn locate_library() -> Result<Self, Error> {
        let executable = own_executable()?;
        let prefix = executable.ancestors().nth(2).unwrap_or(Path::new("/"));
        let provider = Self { directory: prefix.join("lib/libfabric") };
        if !provider.library().is_file() {
            return Err(Error::NoProvider(provider.library()));
        }
        if provider.directory.as_os_str().as_encoded_bytes().contains(&b':') {
            return Err(Error::ColonInPath(provider.directory));
        }
        // Libfabric passes over a library that does not load, and says why only in its debug log.
        load(&provider.library()).map_err(Error::BadProvider)?;
        Ok(provider)
    }

    /// Where the tree's other libraries are.
    pub fn libraries(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn library(&self) -> PathBuf {
        self.directory.join("libhawser-fi.so")
    }
}

/// Checks that one of Hawser's libraries loads, and has its entry point.
pub fn try_loading(library: &Path, entry: &str) -> Result<(), libloading::Error> {
    let library = load(library)?;
    // SAFETY: the symbol is only looked up, never used.
    unsafe { library.get::<*const ()>(entry.as_bytes()) }.map(drop)
}

fn load(library: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: Hawser's own libraries do nothing when this command loads or unloads them.
    unsafe { Library::open(Some(library), RTLD_NOW) }
}

pub fn own_executable() -> Result<PathBuf, Error> {
    env::current_exe().map_err(|cause| Error::System("find the hawser executable", cause))
}
