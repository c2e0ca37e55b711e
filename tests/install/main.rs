//! `make install`, and the set-up that precedes it.

mod c_api;
mod packaging;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;
use test_support::{SOURCE, Tree, finish, make_install, succeed, within};

fn files_under(root: &Path) -> Vec<String> {
    let listing = succeed(within(10, "find").arg(root).args(["!", "-type", "d", "-printf", "%P\n"])).stdout;
    let mut files: Vec<_> = listing.lines().map(str::to_owned).collect();
    files.sort();
    files
}

#[test]
fn destdir_stages_the_whole_tree_and_a_second_install_replaces_it() {
    let stage = TempDir::new().unwrap();
    let destdir = stage.path().join("it's a \"stage\"");
    for _ in 0..2 {
        succeed(make_install().arg("PREFIX=/opt/h").arg(format!("DESTDIR={}", destdir.display())));
    }
    let expected = [
        "bin/hawser",
        "etc/hawser/dat.conf",
        "include/hawser.h",
        "lib/libfabric/libhawser-fi.so",
        "lib/libhawser-mpi.so",
        "lib/libhawser.so",
        "lib/libhawser.so.0",
        "lib/pkgconfig/hawser.pc",
        "share/bash-completion/completions/hawser",
        "share/fish/vendor_completions.d/hawser.fish",
        "share/man/man1/hawser.1",
        "share/modulefiles/hawser",
        "share/zsh/site-functions/_hawser",
    ];
    let (subcommands, files): (Vec<_>, Vec<_>) =
        files_under(&destdir).into_iter().partition(|file| file.contains("/hawser-"));
    assert!(subcommands.contains(&"opt/h/share/man/man1/hawser-run.1".to_owned()), "{subcommands:?}");
    assert_eq!(files, expected.map(|file| format!("opt/h/{file}")));
    let link = fs::read_link(destdir.join("opt/h/lib/libfabric/libhawser-fi.so")).unwrap();
    assert_eq!(link, Path::new("../libhawser.so.0"));
}

#[test]
fn a_tilde_that_the_shell_left_means_home() {
    let stage = TempDir::new().unwrap();
    succeed(make_install().arg("PREFIX=~/x").env("DESTDIR", stage.path()));
    let home = std::env::home_dir().unwrap();
    assert!(stage.path().join(home.strip_prefix("/").unwrap()).join("x/bin/hawser").is_file());
}

#[test]
fn libfabric_loads_the_provider_from_a_moved_tree() {
    let tree = Tree::install();
    let listing = succeed(within(60, tree.hawser()).args(["run", "--", "fi_info", "--list"]));
    assert!(listing.stdout.lines().any(|line| line == "hawser:"), "{listing:?}");
}

#[test]
fn setup_says_what_to_do_about_an_old_rust() {
    let bin = TempDir::new().unwrap();
    let rustc = bin.path().join("rustc");
    fs::write(&rustc, "#!/bin/sh\necho rustc 1.63.0\n").unwrap();
    fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", bin.path().display(), std::env::var("PATH").unwrap());

    let outcome = finish(within(60, Path::new(SOURCE).join("scripts/setup")).env("PATH", path));
    assert!(!outcome.status.success());
    assert!(outcome.stderr.contains("this is 1.63.0") && outcome.stderr.contains("rustup"), "{outcome:?}");
}
