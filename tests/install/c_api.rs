//! `hawser.h` and its library, as a C programmer finds them in a tree that was installed and then moved.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use test_support::{SOURCE, Tree, cards, compile_cases, has_release_build, succeed, within};

const DEADLINE_SECONDS: u32 = 120;
const WARNINGS: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

/// Shared by all the tests, and so in the one scratch folder that needs no removing.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c tree");
    let _ = fs::remove_dir_all(&kept);
    let tree = Tree::install();
    succeed(within(DEADLINE_SECONDS, "mv").arg(tree.prefix()).arg(&kept));
    kept
});

/// The C program whose functions are the cases.
static CASES: LazyLock<PathBuf> = LazyLock::new(|| build("cases", &mut compile_cases("tests/install/c")));

fn pkg_config(options: &[&str]) -> Vec<String> {
    let mut query = within(DEADLINE_SECONDS, "pkg-config");
    query.args(options).arg("hawser").env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
    shlex::split(&succeed(&mut query).stdout).expect("pkg-config quotes as a shell does")
}

fn build(name: &str, compiler: &mut Command) -> PathBuf {
    let program = PREFIX.join(name);
    succeed(compiler.args(WARNINGS).args(pkg_config(&["--cflags", "--libs"])).arg("-o").arg(&program));
    program
}

fn linked(program: impl AsRef<Path>, links: &str) -> Command {
    let mut command = within(DEADLINE_SECONDS, program.as_ref());
    command.env("LD_LIBRARY_PATH", PREFIX.join("lib")).env("HAWSER_LINKS", links);
    command
}

/// Makes a test of each C function `test_NAME`, run over `links`.
macro_rules! cases {
    ($links:ident: $($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                succeed(linked(&*CASES, stringify!($links)).arg(concat!("test_", stringify!($name))));
            }
        )*
    };
}

cases!(shm: bad_arguments settings forked_child bad_one_sided_arguments bad_collective_arguments);
cases!(shm: no_allocation);

#[test]
fn no_system_call() {
    if has_release_build() {
        succeed(linked(&*CASES, "shm").arg("test_no_system_call"));
    }
}

macro_rules! over_link {
    ($link:ident) => {
        mod $link {
            use super::*;

            cases!($link: messages completions truncation probe_and_claim cancel back_pressure threads);
            cases!($link: connect_all killed_peer departed_peer);
            cases!($link: put_and_get vectors notify atomics refusals killed_target uncounted);
            cases!($link: blocking_collectives started_collectives collective_timeout killed_member);
        }
    };
}

over_link!(shm);
over_link!(tcp);

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
fn verbs_on_a_card_a_put_is_one_work_request() {
    succeed(linked(&*CASES, "verbs").envs(cards::environment("mlx5")).arg("test_uncounted"));
}

#[test]
fn the_example_is_clean_under_valgrind() {
    let source = Path::new(SOURCE).join("examples/ping_pong.c");
    let example = build("ping_pong", within(DEADLINE_SECONDS, "cc").args(["-g", "-std=c99", "-pedantic"]).arg(source));
    for link in ["shm", "tcp"] {
        let mut valgrind = linked("valgrind", link);
        valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
        let outcome = succeed(valgrind.arg(&example).arg("50"));
        assert!(outcome.stdout.starts_with(&format!("50 round trips over {link},")), "{outcome:?}");
    }
}

#[test]
fn the_header_serves_c99_and_cpp_and_the_versions_agree() {
    let source = PREFIX.join("version.c");
    let text = "#include <hawser.h>\n#include <stdio.h>\nint main(void) { return puts(hawser_version()) < 0; }\n";
    fs::write(&source, text).unwrap();
    for (compiler, standard) in [("cc", "-std=c99"), ("c++", "-std=c++11")] {
        let program = build(compiler, within(DEADLINE_SECONDS, compiler).args([standard, "-pedantic"]).arg(&source));
        assert_eq!(succeed(&mut linked(program, "shm")).stdout.trim(), env!("CARGO_PKG_VERSION"));
    }
    assert_eq!(pkg_config(&["--modversion"]), [env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_library_has_a_soname_and_exports_only_the_header_and_the_entry_points() {
    let library = PREFIX.join("lib/libhawser.so");
    let dynamic = succeed(within(DEADLINE_SECONDS, "readelf").arg("--dynamic").arg(&library)).stdout;
    assert!(dynamic.lines().any(|line| line.contains("SONAME") && line.ends_with("[libhawser.so.0]")), "{dynamic}");

    let mut nm = within(DEADLINE_SECONDS, "nm");
    let exports = succeed(nm.args(["--dynamic", "--defined-only", "--just-symbols"]).arg(library)).stdout;
    let header = fs::read_to_string(PREFIX.join("include/hawser.h")).unwrap();
    let is_declared = |name: &str| name.starts_with("hawser_") && header.contains(&format!("{name}("));
    let entries = ["hawser_mpi_attach", "fi_prov_ini", "dat_provider_init", "dat_provider_fini"];
    let strays: Vec<_> = exports.lines().filter(|name| !is_declared(name) && !entries.contains(name)).collect();
    assert!(strays.is_empty() && exports.lines().any(is_declared), "{strays:?}");
}
