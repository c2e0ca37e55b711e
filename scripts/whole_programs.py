"""The programs of `scripts/race-tools programs`: how to set each one up, and how to read its answer.

The first three have the sizes of a job at the limit of strong scaling,
where ranks spend a third or more of their time in MPI.
GROMACS on two ranks spends less, even in the smallest box that it takes.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from isolated import ROOT, run_isolated

MELT = Path("/usr/share/lammps/examples/melt/in.melt")
CAVITY = Path("/usr/share/doc/openfoam-examples/examples/incompressible/icoFoam/cavity/cavity")
WATER = Path("/usr/share/gromacs/top/spc216.gro")
PETSC = Path("/usr/lib/petsc")
VARIABLES = {"WM_PROJECT_DIR": "/usr/share/openfoam", "GMX_MAXBACKUP": "-1", "OMP_NUM_THREADS": "1"}


class Reading(NamedTuple):
    answer: float
    """What the program computed. It must not depend on the transport."""
    costs: dict[str, float]
    """The program's own measurements."""


class Program(NamedTuple):
    name: str
    needs: Path
    prepare: Callable[[Path, int], list[str]]
    """Fills a folder for a number of ranks, and returns the command that each runs there."""
    read: Callable[[Path, str], Reading]
    """Takes that folder and what the job printed."""
    tolerance: float
    """The relative difference between answers that rounding explains."""


def tool(folder: Path, *command: str | Path) -> str:
    return run_isolated(command, os.environ | VARIABLES, folder).stdout


def last_number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text, re.MULTILINE)[-1])


def squarest(ranks: int) -> tuple[int, int]:
    rows = max(rows for rows in range(1, ranks + 1) if rows * rows <= ranks and ranks % rows == 0)
    return rows, ranks // rows


def prepare_hpcc(folder: Path, ranks: int) -> list[str]:
    lines = (ROOT / "tests/mpi/hpccinf.txt").read_text().splitlines()
    rows, columns = squarest(ranks)
    lines[5], lines[10], lines[11] = "1500 N", f"{rows} P", f"{columns} Q"
    (folder / "hpccinf.txt").write_text("\n".join([*lines, ""]))
    return ["hpcc"]


def read_hpcc(folder: Path, _output: str) -> Reading:
    # Each job appends to the file, so the last value of each key is this job's.
    found = dict(re.findall(r"^(\w+)=(\S+)$", (folder / "hpccoutf.txt").read_text(), re.MULTILINE))
    if found["Success"] != "1":
        sys.exit("race-tools: HPC Challenge failed its own checks")
    latencies = ["AvgPingPongLatency_usec", "RandomlyOrderedRingLatency_usec"]
    rates = ["AvgPingPongBandwidth_GBytes", "RandomlyOrderedRingBandwidth_GBytes", "MPIRandomAccess_GUPs"]
    costs = {key: float(found[key]) for key in latencies}
    costs |= {f"1/{key}": 1 / float(found[key]) for key in [*rates, "PTRANS_GBs", "MPIFFT_Gflops"]}
    return Reading(float(found["HPL_Xnorm1"]), costs)


def prepare_lammps(_folder: Path, _ranks: int) -> list[str]:
    return ["lmp", "-in", str(MELT), "-log", "none"]


def read_lammps(_folder: Path, output: str) -> Reading:
    total_energy = float(output.partition("Loop time")[0].split()[-2])
    return Reading(total_energy, {})


def prepare_gromacs(folder: Path, ranks: int) -> list[str]:
    """A small box of water, with Ewald sums on a mesh."""
    topology = ['#include "oplsaa.ff/forcefield.itp"', '#include "oplsaa.ff/spc.itp"']
    topology += ["[ system ]", "water", "[ molecules ]"]
    (folder / "topol.top").write_text("\n".join([*topology, ""]))
    width = "1.15" if ranks <= 2 else "1.86"
    tool(folder, "gmx", "solvate", "-cs", WATER, "-box", width, "-o", "conf.gro", "-p", "topol.top")
    parameters = {"nsteps": 40_000 // ranks, "dt": 0.001, "coulombtype": "PME", "rcoulomb": 0.45, "rvdw": 0.45}
    parameters |= {"verlet-buffer-tolerance": -1, "rlist": 0.5}
    parameters |= {"nstcalcenergy": 1, "tcoupl": "v-rescale", "nsttcouple": 1, "tc-grps": "System"}
    parameters |= {"tau-t": 0.1, "ref-t": 300, "ld-seed": 1}
    (folder / "grompp.mdp").write_text("".join(f"{key} = {value}\n" for key, value in parameters.items()))
    tool(folder, "gmx", "grompp")
    return ["gmx_mpi", "mdrun", "-ntomp", "1", "-npme", "0", "-dlb", "no", "-pin", "off", "-noconfout"]


def read_gromacs(folder: Path, _output: str) -> Reading:
    """Trajectories that differ in a last bit soon part, so only the mean potential energy can be compared."""
    averages = (folder / "md.log").read_text().partition("A V E R A G E S")[2]
    names, values = re.findall(r"^(.*Potential.*)\n(.*)$", averages, re.MULTILINE)[0]
    column_width = 15
    return Reading(float(values.split()[names.index("Potential") // column_width]), {})


def prepare_openfoam(folder: Path, ranks: int) -> list[str]:
    """The tutorial's lid-driven cavity on a coarser mesh, with 60 or more iterations in each solve for the pressure."""
    shutil.copytree(CAVITY, folder, dirs_exist_ok=True)
    entries: dict[str, dict[str, str | float]] = {
        "controlDict": {"endTime": 60 / ranks**2, "writeInterval": 1_000_000, "runTimeModifiable": "false"},
        "fvSolution": {
            f"solvers.{field}": "{ solver PCG; preconditioner diagonal; tolerance 1e-6; relTol 0; minIter 60; }"
            for field in ["p", "pFinal"]
        },
    }
    for file, values in entries.items():
        for key, value in values.items():
            tool(folder, "foamDictionary", f"system/{file}", "-entry", key, "-set", str(value))
    header = "FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }"
    rows, columns = squarest(ranks)
    parts = f"numberOfSubdomains {ranks}; method simple; coeffs {{ n ({rows} {columns} 1); }}"
    (folder / "system/decomposeParDict").write_text(f"{header}\n{parts}\n")
    mesh = folder / "system/blockMeshDict"
    mesh.write_text(mesh.read_text().replace("(20 20 1)", "(12 12 1)"))
    tool(folder, "blockMesh")
    tool(folder, "decomposePar")
    return ["icoFoam", "-parallel"]


def read_openfoam(_folder: Path, output: str) -> Reading:
    return Reading(last_number(r"^Courant Number mean: (\S+)", output), {})


def prepare_petsc(folder: Path, ranks: int) -> list[str]:
    flags = tool(folder, "pkg-config", "--cflags", "--libs", "PETSc").split()
    tool(folder, "mpicc.openmpi", "-O2", ROOT / "benches/heat.c", "-o", "heat", *flags)
    return ["./heat", "24", str(24_000 // ranks**2), "-ksp_type", "cg", "-pc_type", "jacobi", "-ksp_rtol", "1e-10"]


def read_petsc(_folder: Path, output: str) -> Reading:
    return Reading(last_number(r"^norm (\S+)", output), {})


PROGRAMS = [
    Program("GROMACS", Path("/usr/bin/gmx_mpi"), prepare_gromacs, read_gromacs, 1e-2),
    Program("OpenFOAM", CAVITY, prepare_openfoam, read_openfoam, 1e-5),
    Program("PETSc", PETSC, prepare_petsc, read_petsc, 1e-9),
    Program("LAMMPS", MELT, prepare_lammps, read_lammps, 1e-6),
    Program("HPCC", Path("/usr/bin/hpcc"), prepare_hpcc, read_hpcc, 1e-6),
]
