//! Generates a table of the calls in `hawser.h`. Nothing is linked: this library is preloaded into every process of a
//! job, and opens Hawser's only in those that use MPI.

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    let bindings = bindgen::builder()
        .header("hawser.h")
        .allowlist_item("(hawser|HAWSER)_.*")
        .dynamic_library_name("Api")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?;
    Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("hawser.rs"))?)
}
