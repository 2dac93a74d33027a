import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from hpcdl.cli import main

from support import HPCDL
from support.training import Training

TIMEOUT_SECONDS = 60

PRELUDE = """
import os, signal, subprocess, sys, time
from pathlib import Path

rank = int(os.environ["HPCDL_RANK"])

def wait_until(condition):
    while not condition():
        time.sleep(0.01)

def announce(name, pid=None):
    Path(f"draft.{name}").write_text(str(pid or os.getpid()))
    os.rename(f"draft.{name}", f"pid.{name}")
"""
# Only for the scripts that use it, since it takes longer to import than they do to run.
FOLDER = """
from hpcdl.control.job_folder import JobFolder
folder = JobFolder.of_this_process()
"""


class Jobs:
    """Runs `hpcdl run` on scripts in a folder of their own."""

    def __init__(self, path):
        self.path = path
        self.temporary = path / "tmp"
        self.temporary.mkdir()
        self.launchers = []

    def script(self, source):
        prelude = PRELUDE + (FOLDER if "folder." in source else "")
        (self.path / "script.py").write_text(prelude + textwrap.dedent(source))
        return [sys.executable, "script.py"]

    def start(self, ranks, source=None, *, words=None, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        launcher = subprocess.Popen(
            [*HPCDL, "run", "-np", str(ranks), *(self.script(source) if source else words)],
            cwd=self.path,
            env={**inherited, "TMPDIR": str(self.temporary), **(env or {})},
            **{**pipes, **options},
        )
        self.launchers.append(launcher)
        return launcher

    def finish(self, launcher, stdin=None):
        output = launcher.communicate(stdin, timeout=TIMEOUT_SECONDS)
        out, err = ((data or b"").decode(errors="surrogateescape") for data in output)
        return subprocess.CompletedProcess(launcher.args, launcher.returncode, out, err)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.01)

    def announced(self, count=0):
        self.wait_until(lambda: len(list(self.path.glob("pid.*"))) >= count)
        return [int(path.read_text()) for path in self.path.glob("pid.*")]

    def state(self, pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return "gone"

    def leftovers(self):
        alive = [pid for pid in self.announced() if self.state(pid) not in ("gone", "Z")]
        return alive + list(self.temporary.glob("hpcdl-*"))


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    for launcher in jobs.launchers:
        with launcher:
            launcher.send_signal(signal.SIGKILL)


@pytest.fixture
def run_here(jobs, monkeypatch, capfdbinary):
    """`hpcdl run` in this process, for cases that need no launcher of their own."""
    monkeypatch.chdir(jobs.path)
    monkeypatch.setattr(tempfile, "tempdir", str(jobs.temporary))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def run(ranks, source=None, *, words=None):
        with pytest.raises(SystemExit) as end:
            main(["run", "-np", str(ranks), *(jobs.script(source) if source else words)])
        out, err = (data.decode(errors="surrogateescape") for data in capfdbinary.readouterr())
        return subprocess.CompletedProcess(words, end.value.code, out, err)

    return run


@pytest.fixture
def new_training(tmp_path_factory):
    """Jobs that mostly wait can run side by side."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(
            contextlib.closing(Training(tmp_path_factory.mktemp("training")))
        )


@pytest.fixture
def training(new_training):
    return new_training()
