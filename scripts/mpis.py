"""The MPIs that the races know: where each is installed, and how to build and launch a program for it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "hawser-race"


class Mpi(NamedTuple):
    name: str
    root: Path
    suffix: str = ""

    def tool(self, name: str) -> Path:
        return self.root / "bin" / (name + self.suffix)

    def is_installed(self) -> bool:
        return self.tool("mpicc").exists()

    def environment(self) -> dict[str, str]:
        if self.name != "impi":
            return os.environ | {"OMPI_CC": "gcc", "MPICH_CC": "gcc"}
        libraries = dict.fromkeys(["LD_LIBRARY_PATH", "FI_PROVIDER_PATH"], f"{self.root}/lib")
        return os.environ | libraries | {"I_MPI_ROOT": str(self.root), "PATH": f"{self.root}/bin:{os.environ['PATH']}"}

    def build(self, source: Path, program: Path) -> None:
        own_libraries = f"-Wl,--disable-new-dtags,-rpath,{self.root / 'lib'}"
        command = [str(self.tool("mpicc")), "-O2", "-pthread", own_libraries, "-o", str(program), str(source)]
        subprocess.run(command, env=self.environment(), check=True)

    def launcher(self, ranks: int, threads: int = 1) -> list[str]:
        """Ranks are bound to cores if each needs just one, and there are enough. Intel MPI sees to that itself."""
        binding = "none" if threads > 1 or ranks > len(os.sched_getaffinity(0)) else "core"
        local = ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        if self.name.startswith("ompi"):
            options = ["--bind-to", binding, "--allow-run-as-root", "--oversubscribe"]
        else:
            options = local if self.name == "impi" else ["-bind-to", binding, *local]
        return [str(self.tool("mpiexec")), "-n", str(ranks), *options]


# Debian's suffixed names reach an MPI even where another is the default. `scripts/race setup` installs the others.
MPIS = {
    mpi.name: mpi
    for mpi in [
        Mpi("ompi4", Path("/usr"), ".openmpi" if Path("/usr/bin/mpicc.openmpi").exists() else ""),
        Mpi("ompi5", CACHE / "ompi5"),
        Mpi("mpich4", Path("/usr"), ".mpich"),
        Mpi("mpich", CACHE / "mpich"),
        Mpi("impi", CACHE / "impi"),
    ]
}
