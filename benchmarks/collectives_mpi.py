"""The `mpi` part of collectives.py: starting ranks with mpirun, and its two contenders."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import flagline
from flagline.launch.bench.cases import Case
from flagline.launch.bench.contenders import Call, Contender
from flagline.launch.bench.job import Job

_ONE_HOST = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FI_PROVIDER": "shm",
    "UCX_TLS": "self,sm",
}
_MPICH_FLAGS = "-launcher fork -hosts 127.0.0.1 -iface lo"
_OPEN_MPI_FLAGS = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl ^tcp,openib,ofi,uct"


def why_not() -> str | None:
    """Why the part cannot run here."""
    if importlib.util.find_spec("mpi4py") is None:
        return "mpi4py is not installed"
    return None if _find_mpirun() else "there is no mpirun beside python or on PATH"


def start_ranks(arguments: Sequence[str], count: int) -> int:
    """Run `python *arguments` as `count` ranks on this host, and return mpirun's status."""
    mpirun = _find_mpirun()
    assert mpirun is not None
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, timeout=60)
    flags = ""
    if "HYDRA" in version.stdout:
        flags = _MPICH_FLAGS
    elif "open-mpi" in version.stdout or "Open MPI" in version.stdout:
        flags = _OPEN_MPI_FLAGS
    command = [mpirun, *flags.split(), "-n", str(count), sys.executable, "-u", *arguments]
    variables = {**_ONE_HOST, **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=variables, stdin=subprocess.DEVNULL).returncode


def _find_mpirun() -> str | None:
    """A wheel of MPI puts its mpirun beside python, and mpi4py prefers that library too."""
    return shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")


class FlaglineOnArrays(Contender):
    name = "flagline"
    about = "flagline.Communicator(MPI.COMM_WORLD) on NumPy arrays"
    exact = True

    def __init__(self, job: Job) -> None:
        from mpi4py import MPI

        self._comm = flagline.Communicator(MPI.COMM_WORLD, timeout=job.timeout)

    def all_reduce(self, case: Case, source: torch.Tensor, out: torch.Tensor) -> Call:
        result = None if out is source else out.numpy()
        return partial(self._comm.all_reduce, source.numpy(), out=result)

    def describe(self, source: torch.Tensor, collective: str) -> tuple[str, int]:
        return self._comm._describe(source, collective)

    def close(self) -> None:
        self._comm.close()


class Mpi4py(Contender):
    name = "mpi4py"

    def __init__(self) -> None:
        from mpi4py import MPI

        vendor, version = MPI.get_vendor()
        self.about = f"{vendor} {'.'.join(map(str, version))}; Allreduce on NumPy arrays"
        self._mpi = MPI

    def all_reduce(self, case: Case, source: torch.Tensor, out: torch.Tensor) -> Call:
        send = self._mpi.IN_PLACE if out is source else source.numpy()
        return partial(self._mpi.COMM_WORLD.Allreduce, send, out.numpy(), self._mpi.SUM)
