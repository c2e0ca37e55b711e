//! The command's manual pages and shell completions, made from its own definition.

use std::io::{self, Write};
use std::path::Path;

use clap::Command;
use clap_complete::Shell;

use crate::error::Error;

pub fn print_completions(shell: Shell, mut command: Command) -> Result<(), Error> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "hawser", &mut script);
    io::stdout().write_all(&script).map_err(Error::Output)
}

pub fn write_pages(command: Command, folder: &Path) -> Result<(), Error> {
    clap_mangen::generate_to(command, folder).map_err(|cause| Error::System("write the manual pages", cause))
}
