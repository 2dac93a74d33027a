"""A user's shell, with or without a real two-node Slurm cluster behind it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hpcdl.cli import main

from support import HPCDL, ROOT, conda_prefix, require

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

    def status(self, *job):
        return json.loads(self.hpcdl("status", "--json", *job).stdout)

    def inside(self, name):
        """The same shell in a new directory."""
        (self.directory / name).mkdir()
        return Shell(self.directory / name, dict(self.variables))

    def for_each(self, cases, check):
        """Calls `check(shell, name, value)` for all at once, since jobs mostly wait."""
        with ThreadPoolExecutor(len(cases)) as pool:
            runs = {
                name: pool.submit(check, self.inside(name), name, cases[name]) for name in cases
            }
        failures = {name: run.exception() for name, run in runs.items() if run.exception()}
        if failures:
            first = next(iter(failures.values()))
            raise AssertionError(f"failed: {', '.join(failures)}") from first

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.run("squeue", "--states=all").stdout
            time.sleep(0.2)

    def reports(self):
        """What the ranks of report.py wrote here, by rank."""
        found = [json.loads(path.read_text()) for path in self.directory.glob("report-*.json")]
        return sorted(found, key=lambda report: int(report.get("RANK", 0)))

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
            launch=next((line for line in lines if re.search(r'rank.sh" [|&]', line)), None),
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


@dataclass
class Controller:
    """The daemons of a lab. A test that stops one stops it for all of that lab's jobs."""

    lab: Path

    def slurm_lab(self, *arguments, **options):
        shell = Shell(ROOT, {**os.environ, "SLURM_LAB_DIR": str(self.lab)})
        return shell.run(SLURM_LAB, *arguments, **options)

    @contextlib.contextmanager
    def paused(self, daemon="slurmctld"):
        """It takes requests, and answers them only afterwards. Commands give up within 2 s."""
        with self.impatient_commands():
            self.slurm_lab("signal", "STOP", daemon)
            try:
                yield
            finally:
                self.slurm_lab("signal", "CONT", daemon)

    @contextlib.contextmanager
    def down(self, daemon="slurmctld"):
        """It refuses connections, and is then started again."""
        self.slurm_lab("signal", "TERM", daemon)
        try:
            with self.impatient_commands():
                yield
        finally:
            self.slurm_lab("start", daemon)

    def forget_jobs(self, next_number):
        """As after MinJobAge, or with a number that was given out before, as after a reset."""
        with self.down():
            for path in self.lab.glob("state/job_state*"):
                path.unlink()
            self._configure("FirstJobId", next_number)

    @contextlib.contextmanager
    def impatient_commands(self):
        self._configure("MessageTimeout", 2)
        try:
            yield
        finally:
            self._configure("MessageTimeout", 10)

    def _configure(self, key, value):
        # Each command reads the file as it starts.
        path = self.lab / "etc" / "slurm" / "slurm.conf"
        others = re.sub(rf"(?m)^{key}=.*\n", "", path.read_text())
        path.with_suffix(".new").write_text(f"{others}{key}={value}\n")
        path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def running_lab(*options):
    require(os.geteuid() == 0, "the Slurm test cluster needs root")
    require(Path("/usr/sbin/slurmctld").exists(), "needs Slurm: tests/slurm-lab install")
    # Not under pytest's folder, whose paths can be too long for Slurm's sockets.
    folder = Path(tempfile.mkdtemp(prefix="hpcdl-lab-"))
    folder.chmod(0o755)
    try:
        started = Controller(folder).slurm_lab("up", *options, status=None)
        require(started.returncode == 0, f"the Slurm test cluster is down: {started.stderr}")
        yield folder
    finally:
        Controller(folder).slurm_lab("down")


@contextlib.contextmanager
def logged_in(shell, lab):
    shell.variables.update(
        PATH=f"{lab}/bin:/usr/bin:/bin",
        SLURM_CONF=f"{lab}/etc/slurm/slurm.conf",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    yield shell
    shell.run("scancel", "--user=root")


@pytest.fixture(scope="session")
def lab(request):
    """Two nodes, or as many as a test gives by indirect parametrization."""
    with running_lab(str(getattr(request, "param", 2))) as folder:
        yield folder


@pytest.fixture
def cluster(login_shell, lab):
    with logged_in(login_shell, lab):
        yield login_shell


@pytest.fixture
def controller(lab):
    return Controller(lab)


@pytest.fixture(scope="module")
def accounting_lab():
    """The clusters `lab` and `other`, with one slurmdbd."""
    with running_lab("--accounting") as folder:
        yield folder


@pytest.fixture
def two_clusters(login_shell, accounting_lab):
    """A shell on each one's login node, with one home, and the first one's daemons."""
    shell = Shell(login_shell.directory, dict(login_shell.variables))
    with logged_in(shell, accounting_lab):
        variables = {
            "SLURM_LAB_HOST": "other-login",
            "SLURM_CONF": f"{accounting_lab}/etc/other-slurm/slurm.conf",
        }
        other = Shell(shell.directory, shell.variables | variables)
        yield shell, other, Controller(accounting_lab)
        other.run("scancel", "--user=root")


@pytest.fixture
def mpirun_rsh_home(tmp_path):
    """Makes a prefix with the stand-in for mpirun_rsh, and the libraries of a real MPI."""

    def make(mpi):
        home = tmp_path / f"rsh-{mpi}"
        (home / "bin").mkdir(parents=True, exist_ok=True)
        if not (home / "lib").exists():
            (home / "lib").symlink_to(conda_prefix(mpi) / "lib")
        stand_in = f"{sys.executable} -S {Path(__file__).with_name('mpirun_rsh.py')}"
        # With UCX's long addresses, the real one loses keys of these newer libraries.
        real = os.environ.get("HPCDL_TEST_MPIRUN_RSH")
        program = f"env MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp {real}" if real else stand_in
        (home / "bin" / "mpirun_rsh").write_text(f'#!/bin/sh\nexec {program} "$@"\n')
        (home / "bin" / "mpirun_rsh").chmod(0o755)
        return home

    return make


@pytest.fixture
def launchers(tmp_path, mpirun_rsh_home):
    """For each launcher, the options that choose it with an MPI that suits it."""
    # A site's own launcher is often a script as careless as this one.
    ibrun = tmp_path / "ibrun"
    ibrun.write_text(f"#!/bin/sh\nexec {conda_prefix('mpich')}/bin/mpiexec $*\n")
    ibrun.chmod(0o755)
    profile = tmp_path / "own.toml"
    profile.write_text(f'launchers.ibrun.command = ["{ibrun}"]\n')
    homes = {
        "torchrun": conda_prefix("mvapich"),
        "mpirun_rsh": mpirun_rsh_home("mvapich"),
        "srun": conda_prefix("mvapich"),
        "mpiexec": conda_prefix("mvapich"),
        "mpirun": conda_prefix("openmpi"),
        "ibrun": conda_prefix("mpich"),
    }
    return {
        name: (f"--site={profile}", f"--launcher={name}", f"--mpi-home={home}")
        for name, home in homes.items()
    }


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


@pytest.fixture
def make_venv(tmp_path):
    """Makes a real virtual environment and returns its `bin`."""

    def make(name):
        prefix = tmp_path / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
        return prefix / "bin"

    return make
