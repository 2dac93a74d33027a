"""preempted(), checkpoints and gpu_index() on one host."""

import os
import pickle
import signal
import subprocess
import sys

import pytest

import hpcdl

from support import HPCDL, ROOT
from support.shell import QUICK_START, Shell


@pytest.fixture
def shell(tmp_path):
    return Shell.at_home(tmp_path, **QUICK_START)


def run(shell, ranks, program, **options):
    return shell.hpcdl("run", "-np", str(ranks), sys.executable, "-c", program, **options)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(shell, name):
    program = f"""
import hpcdl, signal
hpcdl.init()
step = 0
while not hpcdl.preempted():
    step += 1
    if (hpcdl.rank(), step) == (2, 5):
        signal.raise_signal(signal.{name})
assert hpcdl.preempted()
print("stopped at", step)
"""
    assert run(shell, 3, program).stdout.count("stopped at 5\n") == 3


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("hpcdl.preempted()", 0),
        ("hpcdl.preempted(); signal.raise_signal(signal.SIGTERM); assert hpcdl.preempted()", 0),
        ("signal.signal(signal.SIGTERM, print); assert hpcdl.preempted()", 0),
        ("", -signal.SIGTERM),
    ],
    ids=["finished", "stopping", "own handler", "never asked"],
)
def test_a_term_while_python_shuts_down(shell, before, status):
    program = f"""
import hpcdl, signal
class Late:
    def __del__(self, send=signal.raise_signal, number=signal.SIGTERM):
        send(number)
late = Late()
{before}
"""
    (warning := shell.directory / "warning").write_text("warned" if "print" in before else "")
    shell.run(sys.executable, "-c", program, status=status, HPCDL_WARNING_FILE=warning)


def test_a_programs_own_handler_stays(shell):
    program = """
import hpcdl, signal
signal.signal(signal.SIGUSR1, lambda *_: print("own"))
hpcdl.preempted()
signal.raise_signal(signal.SIGUSR1)
print(hpcdl.preempted())
"""
    assert shell.run(sys.executable, "-c", program).stdout == "own\nFalse\n"


def test_ranks_that_are_not_connected_are_told_to_connect(shell):
    result = run(shell, 2, "import hpcdl; hpcdl.preempted()", status=1)
    assert "call hpcdl.init() or torch.distributed.init_process_group() first" in result.stderr


@pytest.mark.parametrize("killed", ["state", "step-2"])
def test_a_kill_while_saving_leaves_the_last_checkpoint(shell, killed):
    program = f"""
import hpcdl, signal
class Fatal:
    def __reduce__(self):
        signal.raise_signal(signal.SIGKILL)
hpcdl.save_checkpoint([bytes(1 << 20), Fatal()], "new/{killed}")
"""
    path = shell.directory / "new" / "state"
    hpcdl.save_checkpoint("whole", path)
    shell.run(sys.executable, "-c", program, status=-signal.SIGKILL)
    assert hpcdl.load_checkpoint(path) == "whole" and len(os.listdir(path.parent)) == 2
    hpcdl.save_checkpoint("next", path)
    assert os.listdir(path.parent) == ["state"]


def test_a_save_spares_one_in_progress_and_other_programs_files(tmp_path):
    class SavesMeanwhile:
        def __reduce__(self):
            hpcdl.save_checkpoint("inner", tmp_path / "state")
            hpcdl.save_checkpoint("inner", tmp_path / "other")
            return str, ("outer",)

    (tmp_path / ".data.download.partial").touch()
    hpcdl.save_checkpoint(SavesMeanwhile(), tmp_path / "state")
    assert hpcdl.load_checkpoint(tmp_path / "state") == "outer"
    assert sorted(os.listdir(tmp_path)) == [".data.download.partial", "other", "state"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
def test_a_checkpoint_keeps_its_permissions(tmp_path, mode):
    class Watcher:
        def __reduce__(self):
            return list, ([draft.stat().st_mode & 0o777 for draft in tmp_path.glob(".*")],)

    (path := tmp_path / "state").touch()
    path.chmod(mode)
    os.chown(path, -1, group := 4242 if os.geteuid() == 0 else os.getegid())
    hpcdl.save_checkpoint(Watcher(), path)
    assert (path.stat().st_mode & 0o777, path.stat().st_gid) == (mode, group)
    assert hpcdl.load_checkpoint(path) == [0o600]


def test_shards_are_not_saved_as_if_they_were_whole(shell):
    program = """
import argparse, hpcdl, hpcdl.torch as hvd, pytest, torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
dist.init_process_group("hpcdl")
mesh = init_device_mesh("cpu", (2,))
shard = torch.nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
for front_end, state in ((hpcdl, {"weight": shard}), (hvd, argparse.Namespace(weight=shard))):
    with pytest.raises((ValueError, OSError), match="rank 0"):
        front_end.save_checkpoint(state, "state")
    assert front_end.load_checkpoint("state") is None
hvd.save_checkpoint(DTensor.from_local(torch.ones(2), mesh, [Replicate()]), "state")
assert hvd.load_checkpoint("state").to_local().tolist() == [1, 1]
"""
    run(shell, 2, program)


def test_a_failed_save_raises_on_every_rank(shell):
    program = """
import hpcdl
hpcdl.init()
assert hpcdl.load_checkpoint("state") is None
hpcdl.save_checkpoint(hpcdl.rank(), "state")
try:
    hpcdl.save_checkpoint(lambda: "cannot be pickled", "state")
except Exception:
    print("kept", hpcdl.load_checkpoint("state"))
"""
    assert run(shell, 2, program).stdout.count("kept 0\n") == 2
    assert os.listdir(shell.directory) == ["state"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "damaged"),
        (pickle.dumps({"step": 1}), "not written by save_checkpoint"),
        (pickle.dumps({"hpcdl_checkpoint": 2}), "has format 2"),
    ],
)
def test_a_bad_checkpoint_is_not_taken_for_none(tmp_path, contents, cause):
    (tmp_path / "state").write_bytes(contents)
    with pytest.raises(ValueError, match=cause):
        hpcdl.load_checkpoint(tmp_path / "state")


def test_local_rank_3_takes_the_only_visible_gpu(shell):
    program = """
import os, hpcdl
print(hpcdl.gpu_index())
for visible in ("3,2,1,0", "3"):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    print(hpcdl.gpu_index())
del os.environ["CUDA_VISIBLE_DEVICES"]
os.environ.update(ROCR_VISIBLE_DEVICES="5", HIP_VISIBLE_DEVICES="0,1,2,3")
print(hpcdl.gpu_index())
"""
    assert shell.run(sys.executable, "-c", program, LOCAL_RANK=3).stdout == "3\n3\n0\n0\n"


@pytest.mark.slow
def test_the_example_resumes_to_the_weights_of_an_unbroken_run(shell):
    import torch

    example = ("run", "-np", "2", sys.executable, ROOT / "examples" / "pytorch_requeue.py")
    endless = [*HPCDL, *example, "--steps=1000000000", "--save-every=20"]
    with subprocess.Popen(endless, cwd=shell.directory, stdout=subprocess.PIPE, text=True) as job:
        try:
            next(line for line in job.stdout if "saved" in line)
            job.send_signal(signal.SIGUSR1)
            job.communicate(timeout=60)
        finally:
            job.kill()
    assert job.returncode == 0

    def saved(name):
        return torch.load(shell.directory / name)["state"]

    stop = saved("checkpoint.pt")["step"]
    assert f"starting at step {stop}\n" in shell.hpcdl(*example, f"--steps={stop + 20}").stdout
    shell.hpcdl(*example, f"--steps={stop + 20}", "--checkpoint=unbroken.pt")
    weights = [saved(name)["model"] for name in ("checkpoint.pt", "unbroken.pt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
