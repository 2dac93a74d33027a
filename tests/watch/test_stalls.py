"""A job that keeps torch's Gloo explains its hangs and crashes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import HPCDL

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("plain_gloo.py")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "log"
    env = {**os.environ, "HPCDL_STALL_WARNING_SECONDS": "1"}
    with path.open("w") as file:
        command = [*HPCDL, "run", "-np", "3", sys.executable, SCRIPT, path]
        subprocess.run(["timeout", "200", *command], env=env, stdout=file, stderr=file)
    return path.read_text()


@pytest.mark.parametrize(
    "words",
    [
        "for gloo:all_reduce of shape [20]: rank 1 on HOST did not call it (slow).",
        "hpcdl:   rank 1 on HOST is here, most recent call last:",
        f'File "{SCRIPT}", line 24, in load_batch',
        "hpcdl:   ranks 0, 2 on HOST are here",
        "goes on: gloo:all_reduce of shape [20] has finished after",
        "for gloo:broadcast of shape [7] in group 1: rank 1 on HOST did not call it (slow).",
        "s for Work.wait: ",
        "of shape [9]: rank 1 on HOST did not answer (stopped, or cut off).",
        "of shape [11]: rank 1 on HOST did not call it, but recv (diverged).",
        "[1] Fatal Python error: Segmentation fault",
        " in crash",
        "rank 1 failed first: it was killed by SIGSEGV",
    ],
)
def test_the_log_says(log, words):
    assert words.replace("HOST", os.uname().nodename) in log, log


def test_doctor_names_the_rank_and_its_line(log):
    until_the_second_hang = log[: log.index("goes on: gloo:all_reduce")].rpartition("\n")[0]
    command = [*HPCDL, "doctor", "--json", "-"]
    told = subprocess.run(command, input=until_the_second_hang, capture_output=True, text=True)
    first = json.loads(told.stdout)["findings"][0]
    assert first["ranks"] == [1] and "plain_gloo.py:" in first["title"], told.stdout


@pytest.mark.parametrize("variable", ["HPCDL_WATCH_FILE=/missing", "HPCDL_WATCH_KEY=no@such:port"])
def test_a_broken_watcher_is_not_noticed(variable):
    command = ["env", variable, sys.executable, "-c", "import torch; print(1 / 0)"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ended.returncode == 1 and len(ended.stderr.splitlines()) <= 5
    assert ended.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("order", ["handle(); import torch", "import torch; handle()"])
def test_a_handler_of_faults_stays(order):
    program = f"""if True:
        import ctypes, os, signal
        libc = ctypes.CDLL(None)
        handle = lambda: libc.signal(signal.SIGSEGV, libc.getpid)  # one that returns, as Java's
        {order}
        os.kill(os.getpid(), signal.SIGSEGV)
        from hpcdl.watch import rank
        rank.start(object())  # as init() does
        os.kill(os.getpid(), signal.SIGSEGV)
    """
    command = [*HPCDL, "run", sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")
