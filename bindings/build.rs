//! Generates libfabric's layouts from its installed headers. The library itself is not linked: an MPI may embed its own
//! copy, and linking would load a second one.

fn main() {
    // libfabric unloads its providers at exit, while the helper thread may still be running.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libhawser.so.0");
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "dat")]
    if let Err(error) = dat::generate() {
        println!("cargo::error=cannot read DAT's headers (Debian: libdapl-dev and libclang-dev): {error}");
    }
    #[cfg(feature = "fabric")]
    if let Err(error) = fabric::generate() {
        println!("cargo::error=cannot read libfabric's headers (Debian: libfabric-dev and libclang-dev): {error}");
    }
}

#[cfg(feature = "dat")]
mod dat {
    use std::error::Error;
    use std::path::PathBuf;

    const HEADERS: &str = "
        #include <netinet/in.h>
        #include <dat2/udat.h>
        #include <dat2/dat_registry.h>
        #include <dat2/dat_ib_extensions.h>
    ";
    const SHIM: &str = "src/dat/extension.c";

    pub fn generate() -> Result<(), Box<dyn Error>> {
        let bindings = bindgen::builder()
            .header_contents("dat.h", HEADERS)
            .allowlist_type("DAT_.*")
            .allowlist_var("DAT_.*")
            .prepend_enum_name(false)
            .derive_default(true)
            .derive_debug(false)
            .generate_comments(false)
            .layout_tests(false)
            .generate()?;
        println!("cargo::rerun-if-changed={SHIM}");
        cc::Build::new().file(SHIM).flag("-fvisibility=hidden").try_compile("dat_extension")?;
        Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("dat.rs"))?)
    }
}

#[cfg(feature = "fabric")]
mod fabric {
    use std::error::Error;
    use std::path::PathBuf;

    use bindgen::callbacks::{IntKind, ParseCallbacks};

    const HEADERS: &str = "
        #include <rdma/fabric.h>
        #include <rdma/fi_atomic.h>
        #include <rdma/fi_collective.h>
        #include <rdma/fi_tagged.h>
        #include <rdma/providers/fi_prov.h>
        typedef char fi_long_double[sizeof(long double)];
    ";

    /// Gives every flag the type of the fields that hold it, whatever its value.
    #[derive(Debug)]
    struct WideFlags;

    impl ParseCallbacks for WideFlags {
        fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
            let is_error_number = name.starts_with("FI_E") && value < 1024;
            Some(if is_error_number { IntKind::U32 } else { IntKind::U64 })
        }
    }

    pub fn generate() -> Result<(), Box<dyn Error>> {
        let bindings = bindgen::builder()
            .header_contents("libfabric.h", HEADERS)
            .allowlist_type("fid?_.*")
            .allowlist_var("FI_.*")
            .prepend_enum_name(false)
            .derive_default(true)
            .generate_comments(false)
            .layout_tests(false)
            .parse_callbacks(Box::new(WideFlags))
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
            .generate()?;
        Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("libfabric.rs"))?)
    }
}
