"""A user's shell, with or without a real two-node Slurm cluster behind it."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import HPCDL, ROOT, require

SLURM_LAB = ROOT / "tests" / "slurm-lab"
LMOD = Path(os.environ.get("LMOD_PKG", "/usr/share/lmod/lmod"))
TIMEOUT_SECONDS = 240


@dataclass
class Shell:
    directory: Path
    variables: dict

    def run(self, *command, status=0, stdin=None, **variables):
        """Runs a command and checks its exit status, unless `status` is None."""
        result = subprocess.run(
            command,
            cwd=self.directory,
            env={**self.variables, **{name: str(value) for name, value in variables.items()}},
            input=stdin,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=TIMEOUT_SECONDS,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def hpcdl(self, *arguments, **options):
        return self.run(*HPCDL, *arguments, **options)

    def submit(self, *arguments, **options):
        return self.hpcdl("submit", *arguments, **options)

    def with_lmod(self, script, *arguments, **options):
        require((LMOD / "init" / "bash").is_file(), f"needs Lmod in {LMOD}")
        script = f"source {LMOD}/init/bash; set -e\n{script}"
        return self.run("bash", "-c", script, "bash", *arguments, **options)


@pytest.fixture
def shell(tmp_path):
    """Has no MPI, no active environment, and an empty PATH but for a few tools."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("bash", "cat", "chmod", "env", "hostname", "mkdir", "rm", "true"):
        (tools / name).symlink_to(shutil.which(name))
    directory = tmp_path / "work"
    directory.mkdir()
    return Shell(directory, {"PATH": str(tools), "HOME": str(tmp_path), "LC_ALL": "C.UTF-8"})


@pytest.fixture
def login_shell(shell):
    """Has the system's programs, which Lmod needs."""
    shell.variables["PATH"] = "/usr/bin:/bin"
    return shell


@pytest.fixture(scope="session")
def lab():
    require(os.geteuid() == 0, "the Slurm test cluster needs root")
    require(Path("/usr/sbin/slurmctld").exists(), "needs Slurm: tests/slurm-lab install")
    # Not under pytest's folder, whose paths can be too long for Slurm's sockets.
    folder = Path(tempfile.mkdtemp(prefix="hpcdl-lab-"))
    folder.chmod(0o755)
    control = Shell(ROOT, {**os.environ, "SLURM_LAB_DIR": str(folder)})
    try:
        started = control.run(SLURM_LAB, "up", status=None)
        require(started.returncode == 0, f"the Slurm test cluster is down: {started.stderr}")
        yield folder
    finally:
        control.run(SLURM_LAB, "down")


@pytest.fixture
def cluster(login_shell, lab):
    login_shell.variables.update(
        PATH=f"{lab}/bin:/usr/bin:/bin",
        SLURM_CONF=f"{lab}/etc/slurm/slurm.conf",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    yield login_shell
    login_shell.run("scancel", "--user=root")


@pytest.fixture
def fake_mpi(tmp_path):
    """Makes the prefix of an MPI that cannot be installed here, for rendering scripts only."""

    def make(version_text, mpiexec=True, name="mpi"):
        home = tmp_path / name
        (home / "lib64").mkdir(parents=True)
        (home / "lib64" / "libmpi.so").write_text(version_text)
        if mpiexec:
            (home / "bin").mkdir()
            (home / "bin" / "mpiexec").touch(0o755)
        return home

    return make


@pytest.fixture
def make_venv(tmp_path):
    """Makes a real virtual environment and returns its `bin`."""

    def make(name):
        prefix = tmp_path / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
        return prefix / "bin"

    return make
