"""A shell on a login node without Slurm. support/slurm.py has the tests' real cluster."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hpcdl.cli import main

from support.shell import Shell
from support.slurm import run_side_by_side


@pytest.fixture
def shell(tmp_path):
    """Has no MPI, no active environment, and an empty PATH but for a few tools."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("bash", "cat", "chmod", "env", "hostname", "mkdir", "rm", "true"):
        (tools / name).symlink_to(shutil.which(name))
    return Shell.at_home(tmp_path, PATH=str(tools))


@pytest.fixture
def dry_run(shell, monkeypatch, capfdbinary):
    """`hpcdl submit --dry-run` in this process, which is several times quicker."""
    monkeypatch.chdir(shell.directory)

    def run(*options, command=("true",), refused=False, **variables):
        environment = {name: str(text) for name, text in (shell.variables | variables).items()}
        with mock.patch.dict(os.environ, environment, clear=True), pytest.raises(SystemExit) as end:
            main(["submit", "--dry-run", *map(str, (*options, "--", *command))])
        script, messages = map(os.fsdecode, capfdbinary.readouterr())
        assert (bool(end.value.code), not script) == (refused, refused), messages
        lines = script.split("\n")
        return SimpleNamespace(
            script=script,
            messages=messages,
            directives=[line[8:] for line in lines if line.startswith("#SBATCH ")],
            launch=next(
                (line.strip() for line in lines if re.search(r'rank.sh" [|&]', line)), None
            ),
            wrapper=script.partition("<<'END_OF_WRAPPER'\n")[2].partition("\nEND_OF_WRAPPER")[0],
        )

    return run


@pytest.fixture
def wrapper_for(shell, dry_run, tmp_path):
    """Writes a job's wrapper. Returns it with the variables of any launcher's only rank."""

    def write(*options, command, **variables):
        path = Path(tempfile.mkdtemp(dir=tmp_path), "rank.sh")
        path.write_bytes(os.fsencode(dry_run(*options, command=command, **variables).wrapper))
        path.chmod(0o700)
        ranks = dict.fromkeys(("PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID"), "0")
        sizes = {"MV2_COMM_WORLD_LOCAL_SIZE": "1", "MPI_LOCALNRANKS": "1", "PATH": "/usr/bin:/bin"}
        return path, {name: str(text) for name, text in (ranks | sizes | variables).items()}

    return write


@pytest.fixture
def login_shell(shell):
    """Has the system's programs, which Lmod needs."""
    shell.variables["PATH"] = "/usr/bin:/bin"
    return shell


@pytest.fixture
def fake_mpi(tmp_path):
    """Makes the prefix of an MPI that cannot be installed here, for rendering scripts only."""

    def make(version_text, mpiexec=True, name="mpi", mpirun_rsh=False):
        home = tmp_path / name
        (home / "lib64").mkdir(parents=True)
        (home / "lib64" / "libmpi.so").write_text(version_text)
        (home / "bin").mkdir()
        for program in ["mpiexec", "mpirun"] * mpiexec + ["mpirun_rsh"] * mpirun_rsh:
            (home / "bin" / program).touch(0o755)
        return home

    return make


@pytest.fixture(scope="session")
def lab_outcomes():
    return {}


@pytest.fixture
def lab_outcome(request, lab_outcomes, tmp_path_factory):
    """The first test of a folder that is `on_lab` runs all that were selected there."""
    if request.node not in lab_outcomes:
        tests = {
            item: item.function
            for item in request.session.items
            if item.path.parent == request.path.parent and "lab_outcome" in item.fixturenames
        }
        lab_outcomes.update(run_side_by_side(tests, tmp_path_factory))
    return lab_outcomes[request.node]
