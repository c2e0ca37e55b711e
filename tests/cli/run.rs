//! `hawser run`, with commands that are not MPI jobs.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::{hawser, imitate_mpich_on_ch3};
use test_support::{Tree, finish, succeed, within};

#[test]
fn the_command_replaces_hawser_and_gets_its_words_untouched() {
    let tree = Tree::install();
    let script = r#"readlink /proc/$PPID/exe; printf '%s|' "$@"; exit 7"#;
    let outcome = finish(&mut hawser(&tree, &["run", "--", "sh", "-c", script, "-", "a b", "$HOME", "--print", ""]));
    assert_eq!(outcome.status.code(), Some(7));
    assert!(outcome.stdout.ends_with("/timeout\na b|$HOME|--print||"), "{outcome:?}");
}

#[test]
fn a_missing_command_is_named_with_the_shells_status() {
    let outcome = finish(&mut hawser(&Tree::install(), &["run", "--", "no-such-launcher"]));
    assert_eq!(outcome.status.code(), Some(127));
    assert!(outcome.stderr.contains("no-such-launcher"), "{outcome:?}");
}

#[test]
fn no_variable_that_steers_an_mpi_or_libfabric_changes() {
    let tree = Tree::install();
    let before = succeed(&mut within(60, "env")).stdout;
    let after = succeed(&mut hawser(&tree, &["run", "env"])).stdout;
    let changed = after.lines().filter(|line| !before.lines().any(|old| old == *line));
    let mut names: Vec<_> = changed.filter_map(|line| line.split('=').next()).collect();
    names.sort_unstable();
    let for_open_mpis_launchers = ["OMPI_MCA_mca_base_env_list_internal", "PMIX_MCA_pmdl_ompi_include_envars"];
    let for_hawser = ["ASAN_OPTIONS", "DAT_OVERRIDE", "LD_LIBRARY_PATH", "LD_PRELOAD"];
    assert_eq!(names, [&for_hawser[..], &for_open_mpis_launchers].concat());
}

#[test]
fn a_launchers_name_among_a_programs_arguments_means_nothing() {
    let outcome = succeed(&mut hawser(&Tree::install(), &["run", "echo", "mpiexec", "-x", "LD_PRELOAD=mine"]));
    assert_eq!(outcome.stdout, "mpiexec -x LD_PRELOAD=mine\n");
}

#[test]
fn libfabric_offers_only_hawser_to_a_program_and_never_to_an_mpi() {
    let tree = Tree::install();
    let providers = |command: &mut Command| {
        let listing = succeed(command.arg("fi_info").env("FI_PROVIDER", "tcp")).stdout;
        let names = listing.lines().filter_map(|line| line.strip_prefix("provider: "));
        names.map(str::to_owned).collect::<BTreeSet<_>>()
    };
    assert_eq!(providers(&mut hawser(&tree, &["run"])), ["hawser".to_owned()].into());
    let beside_an_mpi = providers(hawser(&tree, &["run"]).env("LD_PRELOAD", "libmpich.so.12"));
    assert_eq!(beside_an_mpi, providers(&mut within(60, "env")));

    // What such a program starts may be an MPI job.
    let mut parent = hawser(&tree, &["run", "sh", "-c", "echo $FI_PROVIDER,$FI_PROVIDER_PATH"]);
    assert_eq!(succeed(parent.env("LD_PRELOAD", "libfabric.so.1").env("FI_PROVIDER", "tcp")).stdout, "tcp,\n");
}

#[test]
fn over_libfabric_the_users_settings_stay_unless_they_pick_another_transport() {
    let tree = Tree::install();
    let mut command =
        hawser(&tree, &["run", "--libfabric", "printenv", "FI_PROVIDER_PATH", "OMPI_MCA_osc", "OMPI_MCA_pml"]);
    command.env("FI_PROVIDER_PATH", "/mine").env("OMPI_MCA_osc", "pt2pt").env("OMPI_MCA_pml", "ucx");
    assert_eq!(succeed(&mut command).stdout, format!("{}/lib/libfabric:/mine\npt2pt\ncm\n", tree.prefix().display()));
}

#[test]
fn printed_settings_equal_those_of_a_run_and_can_be_applied_twice() {
    let tree = Tree::install();
    let environment_of = |script: &str| {
        let mut shell = within(60, "sh");
        shell
            .args(["-ec", script])
            .arg(tree.hawser())
            .env("FI_PROVIDER_PATH", "/it's $(mine)")
            .env("HAWSER_LOG", "hawser=warn");
        let mut variables: Vec<_> = succeed(&mut shell).stdout.lines().map(str::to_owned).collect();
        variables.retain(|variable| !variable.starts_with("_="));
        variables.sort();
        variables
    };
    let direct = environment_of(r#""$0" run -- env"#);
    assert_eq!(environment_of(r#"eval "$("$0" run --print -- env)""#), direct);
    assert_eq!(environment_of(r#"eval "$("$0" run --print)"; "$0" run -- env"#), direct);
}

#[test]
fn a_provider_that_is_damaged_or_absent_stops_the_job() {
    let tree = Tree::install();
    let assert_stops = |advice: &str| {
        let outcome = finish(&mut hawser(&tree, &["run", "--", "echo", "ran"]));
        assert!(!outcome.status.success() && outcome.stdout.is_empty(), "{outcome:?}");
        assert!(
            outcome.stderr.contains("lib/libfabric/libhawser-fi.so") && outcome.stderr.contains(advice),
            "{outcome:?}"
        );
    };
    let library = tree.prefix().join("lib/libhawser.so.0");
    fs::write(&library, "not a library").unwrap();
    assert_stops("does not load");
    fs::remove_file(&library).unwrap();
    assert_stops("make install");
}

#[test]
fn over_libfabric_a_launcher_that_would_not_use_hawser_is_refused() {
    let tree = Tree::install();
    imitate_mpich_on_ch3(tree.scratch());
    let outcome = finish(hawser(&tree, &["run", "--libfabric", "--"]).arg(tree.scratch().join("mpiexec.hydra")));
    assert!(!outcome.status.success() && outcome.stderr.contains("--with-device=ch4:ofi"), "{outcome:?}");

    let command = ["--", "nice", "mpiexec.openmpi", "--mca", "pml", "ob1", "--version"];
    succeed(hawser(&tree, &["run"]).args(command));
    let outcome = finish(hawser(&tree, &["run", "--libfabric"]).args(command));
    assert!(!outcome.status.success() && outcome.stderr.contains("`--mca pml ob1`"), "{outcome:?}");
}

#[test]
fn a_misspelt_setting_draws_a_warning() {
    let outcome = succeed(hawser(&Tree::install(), &["run", "--", "true"]).env("HAWSER_LINK", "tcp"));
    assert!(outcome.stderr.contains("HAWSER_LINKS"), "{outcome:?}");
}

#[test]
fn the_library_is_preloaded_last_except_over_libfabric() {
    let tree = Tree::install();
    let preloads = |options: &[&str]| {
        let mut command = hawser(&tree, &[&["run"], options, &["--", "printenv", "LD_PRELOAD"]].concat());
        succeed(command.env("LD_PRELOAD", "libm.so.6")).stdout
    };
    assert_eq!(preloads(&[]), "libm.so.6:libhawser-mpi.so\n");
    assert_eq!(preloads(&["--libfabric"]), "libm.so.6\n");
    assert_eq!(preloads(&["--no-collectives"]), "libm.so.6:libhawser-mpi.so\n");
    let inner = tree.hawser().display().to_string();
    assert_eq!(preloads(&["--", &inner, "run", "--libfabric"]), "libm.so.6\n");

    // Only a path with a space needs the search path.
    let plain = tree.scratch().join("plain");
    fs::rename(tree.prefix(), &plain).unwrap();
    let script = "echo $LD_PRELOAD $HAWSER_REPORT $LD_LIBRARY_PATH; grep -c libhawser.so /proc/self/maps || true";
    let mut command = within(60, plain.join("bin/hawser"));
    let outcome = succeed(command.args(["run", "--report", "sh", "-c", script]).env_remove("LD_LIBRARY_PATH"));
    assert_eq!((outcome.stdout, &*outcome.stderr), (format!("{}/lib/libhawser-mpi.so on\n0\n", plain.display()), ""));

    fs::remove_file(plain.join("lib/libhawser-mpi.so")).unwrap();
    let outcome = finish(within(60, plain.join("bin/hawser")).args(["run", "true"]));
    assert!(!outcome.status.success() && outcome.stderr.contains("install Hawser again"), "{outcome:?}");
}
