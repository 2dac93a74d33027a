"""Runs a launcher or a script as a user's shell would, with all ranks on this host."""

import os
import subprocess

import pytest

TIMEOUT_SECONDS = 140  # Horovod spins, so its four ranks are slow on two busy cores
_STALE = ("HPCDL_", "HOROVOD_", "SLURM_", "PMI_", "PMIX_")
# All ranks are on this host, so no MPI needs to probe or use a network.
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "UCX_TLS": "self,sm",
    "HYDRA_LAUNCHER": "fork",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def run_program(*command, cwd, status=0, **variables):
    """`status=None` accepts any exit code."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_STALE)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = inherited | _VARIABLES | {k: str(v) for k, v in variables.items()}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # A launcher takes its ranks along.
            pytest.fail("timed out:\n" + "".join(process.communicate(timeout=60)))
    assert status in (None, process.returncode), out + err
    return subprocess.CompletedProcess(command, process.returncode, out, err)
