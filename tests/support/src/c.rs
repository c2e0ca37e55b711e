//! Test programs in C. `tests/support/c/check.h` says how to write one.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{SOURCE, within};

/// A command that compiles the C files of `folder`, a path within the checkout. The caller adds libraries and `-o`.
///
/// The program runs the function that its argument names.
pub fn compile_cases(folder: &str) -> Command {
    let shared = Path::new(SOURCE).join("tests/support/c");
    let mut cc = within(120, "cc");
    cc.args(["-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-rdynamic", "-I"]).arg(&shared);
    for folder in [shared, Path::new(SOURCE).join(folder)] {
        let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        cc.args(files.filter(|path| path.extension() == Some("c".as_ref())));
    }
    cc.arg("-ldl");
    cc
}
