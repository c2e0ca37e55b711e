//! An installed Hawser, for the tests that use it as a user does.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

use crate::{skip, succeed, within};

/// The root of the checkout.
pub const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// Names a folder, such as `target/debug`, whose build the tests use in place of a release build.
const BUILD_DIR: &str = "TEST_BUILD_DIR";
/// Long enough to build.
const MAKE_SECONDS: u32 = 900;

/// An installation that was then moved, to a path with a space in it.
pub struct Tree {
    scratch: TempDir,
}

impl Tree {
    /// Installs what is in [`build_dir`].
    pub fn install() -> Self {
        Self::install_by(|prefix| {
            let mut install = within(120, Path::new(SOURCE).join("scripts/install"));
            succeed(install.arg(build_dir()).arg(prefix).env_remove("DESTDIR"));
        })
    }

    /// Has `install` fill a prefix.
    pub fn install_by(install: impl FnOnce(&Path)) -> Self {
        let tree = Self { scratch: TempDir::new().expect("a temporary directory") };
        let first = tree.scratch().join("first");
        install(&first);
        fs::rename(first, tree.prefix()).expect("the tree moves");
        tree
    }

    /// A directory for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Where the installation is now.
    pub fn prefix(&self) -> PathBuf {
        self.scratch().join("moved tree")
    }

    /// The installed command.
    pub fn hawser(&self) -> PathBuf {
        self.prefix().join("bin/hawser")
    }
}

/// The folder that holds the command and the libraries. The first call builds them, unless `TEST_BUILD_DIR` is set.
pub fn build_dir() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = env::var_os(BUILD_DIR).map(PathBuf::from).unwrap_or_else(|| {
            succeed(&mut make("build"));
            PathBuf::from(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("release")
        });
        Path::new(SOURCE).join(folder)
    });
    &FOLDER
}

/// Whether [`build_dir`] holds a release build. If not, the test is [skipped](skip).
pub fn has_release_build() -> bool {
    let is_release = build_dir().ends_with("release");
    if !is_release {
        skip("this test needs a release build");
    }
    is_release
}

/// `make install`, with no prefix chosen yet.
pub fn make_install() -> Command {
    make("install")
}

fn make(target: &str) -> Command {
    let mut make = within(MAKE_SECONDS, "make");
    make.args(["-C", SOURCE, target]).env_remove("MAKEFLAGS").env_remove("PREFIX").env_remove("DESTDIR");
    make
}
