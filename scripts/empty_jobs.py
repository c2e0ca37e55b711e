"""The `start` suite of race-tools: how much longer an empty job takes under Hawser, on each MPI that is installed."""

import shlex
import statistics
import sys
import time
from pathlib import Path

from isolated import ROOT, run_isolated
from mpis import Mpi

RANKS = [2, 16]


def seconds(mpi: Mpi, program: Path, ranks: int, wrapper: list[str]) -> float:
    launch = [*wrapper, *mpi.launcher(ranks), str(program)]
    start = time.monotonic()
    job = run_isolated(launch, mpi.environment(), limit=60)
    elapsed = time.monotonic() - start
    # Hawser says so if the job runs without it.
    if "hawser:" in job.stderr:
        sys.exit(f"race-tools: {shlex.join(launch)} did not run cleanly: {job.stderr}")
    return elapsed


def race_starts(prefix: Path, folder: Path, mpis: list[Mpi], rounds: int) -> None:
    print(f"{'Median seconds':<20}{'alone':>10}{'hawser':>10}{'longer':>10}")
    for mpi in filter(Mpi.is_installed, mpis):
        program = folder / mpi.name
        mpi.build(ROOT / "benches/mpi_empty.c", program)
        for ranks in RANKS:
            wrappers = [[], [str(prefix / "bin/hawser"), "run", "--"]]
            samples = [[seconds(mpi, program, ranks, wrapper) for wrapper in wrappers] for _ in range(rounds)]
            alone, hawser = map(statistics.median, zip(*samples, strict=True))
            print(f"{f'{mpi.name}, {ranks} ranks':<20}{alone:>10.3f}{hawser:>10.3f}{hawser - alone:>10.3f}", flush=True)
