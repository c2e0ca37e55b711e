"""Runs the commands of the races, each with a loopback network and a /dev/shm of its own."""

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def try_isolated(
    command: Sequence[str | Path], env: Mapping[str, str], folder: Path | None = None, limit: int = 300
) -> subprocess.CompletedProcess[str]:
    """The command's status is 124 if it has not ended within `limit` seconds."""
    isolated: list[str | Path] = [ROOT / "tests/mpi/isolate", "timeout", "-k", "5", str(limit), *command]
    return subprocess.run(
        isolated, check=False, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def run_isolated(
    command: Sequence[str | Path], env: Mapping[str, str], folder: Path | None = None, limit: int = 300
) -> subprocess.CompletedProcess[str]:
    """Ends the race unless the command succeeds within `limit` seconds."""
    job = try_isolated(command, env, folder, limit)
    if job.returncode != 0:
        sys.exit(f"race-tools: {shlex.join(map(str, command))} ended with {job.returncode}:\n{job.stdout}{job.stderr}")
    return job
