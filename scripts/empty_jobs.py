"""The `start` suite of race-tools: how much longer an empty job takes under Hawser, on each MPI that is installed."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from isolated import ROOT, run_isolated

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "hawser-race"
OPEN_MPI = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
HYDRA = ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
RANKS = [2, 16]


class Mpi(NamedTuple):
    name: str
    root: Path
    options: list[str]
    suffix: str = ""

    def tool(self, name: str) -> Path:
        return self.root / "bin" / (name + self.suffix)

    def environment(self) -> dict[str, str]:
        env = os.environ | {"OMPI_CC": "gcc", "MPICH_CC": "gcc"}
        if self.name == "impi":
            env |= dict.fromkeys(["LD_LIBRARY_PATH", "FI_PROVIDER_PATH"], f"{self.root}/lib")
            env |= {"I_MPI_ROOT": str(self.root), "PATH": f"{self.root}/bin:{env['PATH']}"}
        return env


MPIS = [
    Mpi("ompi4", Path("/usr"), OPEN_MPI, ".openmpi"),
    Mpi("ompi5", CACHE / "ompi5", OPEN_MPI),
    Mpi("mpich4", Path("/usr"), HYDRA, ".mpich"),
    Mpi("mpich5", CACHE / "mpich", HYDRA),
    Mpi("impi", CACHE / "impi", HYDRA),
]


def seconds(mpi: Mpi, program: Path, ranks: int, wrapper: list[str]) -> float:
    launch = [*wrapper, str(mpi.tool("mpiexec")), *mpi.options, "-n", str(ranks), str(program)]
    start = time.monotonic()
    job = run_isolated(launch, mpi.environment(), limit=60)
    elapsed = time.monotonic() - start
    # Hawser says so if the job runs without it.
    if "hawser:" in job.stderr:
        sys.exit(f"race-tools: {shlex.join(launch)} did not run cleanly: {job.stderr}")
    return elapsed


def race_starts(prefix: Path, folder: Path, mpis: list[Mpi], rounds: int) -> None:
    print(f"{'Median seconds':<20}{'alone':>10}{'hawser':>10}{'longer':>10}")
    for mpi in (mpi for mpi in mpis if mpi.tool("mpicc").exists()):
        program = folder / mpi.name
        own_libraries = f"-Wl,--disable-new-dtags,-rpath,{mpi.root / 'lib'}"
        compiler = [str(mpi.tool("mpicc")), own_libraries, "-o", str(program), str(ROOT / "benches/mpi_empty.c")]
        subprocess.run(compiler, env=mpi.environment(), check=True)
        for ranks in RANKS:
            wrappers = [[], [str(prefix / "bin/hawser"), "run", "--"]]
            samples = [[seconds(mpi, program, ranks, wrapper) for wrapper in wrappers] for _ in range(rounds)]
            alone, hawser = map(statistics.median, zip(*samples, strict=True))
            print(f"{f'{mpi.name}, {ranks} ranks':<20}{alone:>10.3f}{hawser:>10.3f}{hawser - alone:>10.3f}", flush=True)
