//! The ways in and out: the Debian package, the module file, and `make uninstall`.

use std::fs;
use std::path::Path;

use crate::files_under;
use test_support::{SOURCE, Tree, build_dir, finish, succeed, within};

#[test]
fn uninstalling_removes_all_of_hawser_and_nothing_else() {
    let tree = Tree::install();
    fs::write(tree.prefix().join("lib/libother.so"), "").unwrap();
    let uninstall = || {
        let mut make = within(60, "make");
        finish(
            make.args(["-C", SOURCE, "uninstall"])
                .env("PREFIX", tree.prefix())
                .env_remove("DESTDIR")
                .env_remove("MAKEFLAGS"),
        )
    };
    assert!(uninstall().status.success());
    assert_eq!(files_under(&tree.prefix()), ["lib/libother.so"]);
    let again = uninstall();
    assert!(!again.status.success() && again.stderr.contains("Hawser is not in"), "{again:?}");
}

#[test]
fn the_debian_package_holds_a_provider_where_libfabric_looks() {
    let tree = Tree::install();
    let (package, root) = (tree.scratch().join("hawser.deb"), tree.scratch().join("root"));
    succeed(within(120, Path::new(SOURCE).join("scripts/deb")).arg(build_dir()).arg(&package));
    let depends = succeed(within(60, "dpkg-deb").arg("--field").arg(&package).arg("Depends")).stdout;
    assert!(depends.contains("libc6"), "{depends}");

    succeed(within(60, "dpkg-deb").arg("--extract").arg(&package).arg(&root));
    let libraries = succeed(within(60, "pkg-config").args(["--variable=libdir", "libfabric"])).stdout;
    let providers = root.join(libraries.trim().trim_start_matches('/')).join("libfabric");
    let listing = succeed(within(60, "fi_info").arg("--list").env("FI_PROVIDER_PATH", providers));
    assert!(listing.stdout.lines().any(|line| line == "hawser:"), "{listing:?}");
}

#[test]
fn the_module_file_finds_a_moved_tree() {
    let tree = Tree::install();
    let mut modules = within(60, "/usr/lib/modulecmd.tcl");
    let script =
        succeed(modules.args(["sh", "load", "hawser"]).env("MODULEPATH", tree.prefix().join("share/modulefiles")));
    let found = succeed(within(60, "sh").arg("-c").arg(format!("{}\ncommand -v hawser", script.stdout)));
    assert_eq!(Path::new(found.stdout.trim()), tree.hawser());
}
