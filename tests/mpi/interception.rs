//! Every way in which a call can reach MPI must lead to Hawser.

use test_support::{SOURCE, succeed, within};

use crate::cases::{PLAIN_MESSAGES, assert_plain_is_carried};
use crate::job::{Cluster, DEADLINE_SECONDS};
use crate::library::Mpi;
use crate::report::Report;

const PROFILE: &str = "profiled 1 reductions and 1 exchanges";

#[test]
fn each_fortran_binding_is_carried() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        for binding in mpi.fortran_bindings() {
            let program = mpi.compile("tests/mpi/bindings.F90", &[binding, "-fallow-argument-mismatch"]);
            let (report, _) = Report::of_job(cluster.run(mpi, 2).arg(program));
            let expected = [("Allgather", 8), ("Allreduce", 16), ("Barrier", 0), ("Ibarrier", 0), ("Scan", 16)];
            let expected = expected.map(|(name, bytes)| (name.to_owned(), [2, 2, bytes]));
            assert_eq!((report.rows, report.messages), (expected.into(), 10), "{mpi:?} {binding}");
        }
    }
}

#[test]
fn a_cpp_program_is_carried_and_its_exceptions_pass() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let (report, _) = Report::of_job(cluster.run(mpi, 2).arg(mpi.compile("tests/mpi/bindings.cpp", &[])));
        assert_eq!(report.messages, 4, "{mpi:?}");
    }
}

#[test]
fn an_mpi_that_is_loaded_locally_is_found() {
    let Some(cluster) = Cluster::one_host() else { return };
    let host = cluster.tree.scratch().join("host");
    succeed(within(DEADLINE_SECONDS, "cc").arg(format!("{SOURCE}/tests/mpi/plugin.c")).arg("-o").arg(&host));
    for mpi in Mpi::chosen() {
        let plugin = mpi.compile("tests/mpi/plugin.c", &["-shared", "-fPIC", "-DLIBRARY"]);
        let (report, _) = Report::of_job(cluster.run(mpi, 2).arg(&host).arg(plugin));
        assert_eq!((report.rows["Bcast"][1], report.messages), (2, 2), "{mpi:?}");
    }
}

#[test]
fn a_profiler_sees_every_call_wherever_it_is_preloaded() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let profiler = mpi.compile("tests/mpi/profiler.c", &["-shared", "-fPIC"]).display().to_string();
        let [mut before, mut after] = [cluster.run(mpi, 2), cluster.run(mpi, 2)];
        before.args([if mpi.is_open_mpi() { "-x" } else { "-env" }, &format!("LD_PRELOAD={profiler}")]);
        after.args(["env", &format!("LD_PRELOAD=libhawser-mpi.so:{profiler}")]);
        for mut job in [before, after] {
            let outcome = assert_plain_is_carried(&mut job, mpi);
            assert_eq!(outcome.stdout.matches(PROFILE).count(), 2, "{job:?}: {outcome:?}");
        }
    }
}

#[test]
fn a_profiler_that_is_linked_into_the_program_sees_every_call() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let program = mpi.compile("tests/mpi/cases.c", &["-D_GNU_SOURCE=", "-include", "tests/mpi/profiler.c"]);
        let (report, outcome) = Report::of_job(cluster.run(mpi, 2).arg(program).arg("plain"));
        assert_eq!((outcome.stdout.matches(PROFILE).count(), report.messages), (2, PLAIN_MESSAGES), "{outcome:?}");
    }
}

#[test]
fn a_library_that_binds_deeply_is_carried_too() {
    let Some(cluster) = Cluster::one_host() else { return };
    let host = cluster.tree.scratch().join("deep-host");
    succeed(within(DEADLINE_SECONDS, "cc").arg(format!("{SOURCE}/tests/mpi/deep_binding.c")).arg("-o").arg(&host));
    for mpi in Mpi::chosen() {
        let copy = |name| mpi.compile("tests/mpi/deep_binding.c", &["-shared", "-fPIC", "-DLIBRARY", name]);
        let (report, _) = Report::of_job(cluster.run(mpi, 2).arg(&host).arg(copy("-DFIRST")).arg(copy("-DSECOND")));
        assert_eq!(report.messages, 2, "{mpi:?}");
    }
}

#[test]
fn a_world_that_begins_inside_a_session_is_carried() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen().into_iter().filter(|&mpi| mpi != Mpi::OpenMpi4) {
        let (report, _) = Report::of_job(cluster.run(mpi, 2).arg(mpi.compile("tests/mpi/sessions.c", &[])));
        assert_eq!(report.messages, 6, "{mpi:?}");
    }
}
