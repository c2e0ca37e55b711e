//! Compiles the bench of cards, which would take long in the emulated guest that uses it.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cards");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("libcards.so");
    println!("cargo::rustc-env=CARDS_LIBRARY={}", library.display());
    let files = fs::read_dir("cards")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let compiled = Command::new("cc")
        .args(["-O2", "-g", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"])
        .args(files.iter().filter(|file| file.extension() == Some("c".as_ref())))
        .args(["-Wl,--no-as-needed", "-libverbs", "-ldl", "-o"])
        .arg(&library)
        .status()?;
    // The other tests need no verbs.
    if !compiled.success() {
        println!("cargo::warning=the bench of cards was not built: it needs libibverbs-dev (scripts/setup verbs)");
        // Cargo runs this again while the file is missing, so the bench appears once the package is installed.
        fs::remove_file(&library).ok();
        println!("cargo::rerun-if-changed={}", library.display());
    }
    Ok(())
}
