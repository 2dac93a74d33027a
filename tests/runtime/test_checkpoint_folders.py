"""Checkpoints with DTensors."""

import os

import pytest

from support.forked import TORCH, run_forked

TRAINING = """
import os, shutil, signal, torch, torch.distributed as dist, hpcdl.torch as hvd
from pathlib import Path
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

os.chdir(os.environ["TEST_WORK"])
torch.set_default_dtype(torch.float64)
dist.init_process_group("hpcdl")

def build(shard=lambda model: model, saved=None):
    torch.manual_seed(0)
    model = shard(torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 2)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3, foreach=False)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer

def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(3.0).add(step).sin()[None]).square().sum().backward()
        optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": steps.stop}

def check(state):
    expected = train(*build(), range(state["step"]))["model"]
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state["model"].items()}
    torch.testing.assert_close(whole, dict(expected))

def resume(shard, **options):
    saved = hvd.load_checkpoint("state", **options)
    check(state := train(*build(shard, saved), range(saved["step"], saved["step"] + 2)))
    return state
"""


@pytest.fixture
def run(tmp_path):
    (work := tmp_path / "work").mkdir()

    def run(ranks, program, **options):
        (script := tmp_path / "program.py").write_text(
            "from harness import RANK, SIZE, raises, report\n" + TRAINING + program
        )
        return run_forked(ranks, script, TORCH, env={"TEST_WORK": str(work)}, **options)

    run.work = work
    return run


def test_fsdp_resumes_at_any_size_and_into_a_plain_model(run):
    run(2, "hvd.save_checkpoint(train(*build(), range(1)), 'state')")
    (run.work / "state").chmod(0o600)
    run(2, "hvd.save_checkpoint(train(*build(fully_shard), range(2)), 'state')")
    assert (run.work / "state").stat().st_mode & 0o777 == 0o700
    for ranks in (3, 1):
        run(ranks, "hvd.save_checkpoint(resume(fully_shard), 'state')")
    assert os.listdir(run.work) == ["state"] and len(os.listdir(run.work / "state")) == 2
    program = """
state = resume(lambda model: model, whole=True)
dist.destroy_process_group()
hvd.init()
check(hvd.load_checkpoint("state"))
hvd.save_checkpoint(state, "state")
report(hvd.load_checkpoint("state")["step"])
"""
    assert run(2, program).results == [8, 8]
    assert os.listdir(run.work / "state") == ["index.pt"]


def test_a_mesh_of_two_dimensions_has_to_be_given(run):
    program = """
mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("data", "tensor"))
def shard(model):
    from torch.distributed.tensor import Replicate
    plan = {"0": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, mesh["tensor"], plan)
    return fully_shard(model, mesh=mesh["data"])
if SIZE == 4:
    hvd.save_checkpoint(train(*build(shard), range(2)), "state")
    with raises(ValueError, "mesh=", "data"):
        hvd.load_checkpoint("state")
resume(shard, mesh=mesh)
"""
    run(4, program)
    run(2, program)


@pytest.mark.parametrize("before", ["nothing", "file", "folder"])
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(run, before):
    """A copy of the disk before each change to it is what a kill would leave."""
    program = f"""
import sys
if {before != "nothing"}:
    shard = fully_shard if {before == "folder"} else lambda model: model
    hvd.save_checkpoint(train(*build(shard), range(1)), "live/state")
state, copies = train(*build(fully_shard), range(2)), []
Path("live").mkdir(exist_ok=True)

def copy_disk(event, _):
    global is_on
    if is_on and event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        is_on = False
        try:
            copies.append(shutil.copytree("live", f"copy{{len(copies)}}"))
        except OSError:  # the other rank has just renamed its file
            shutil.rmtree(f"copy{{len(copies)}}")
        is_on = True

import torch.distributed.checkpoint
is_on = RANK == 0
sys.addaudithook(copy_disk)
hvd.save_checkpoint(state, "live/state")
is_on, steps = False, []
for folder in [*hvd.broadcast_object(copies), "live"]:
    saved = hvd.load_checkpoint(f"{{folder}}/state")
    steps.append(saved["step"] if saved else 0)
    if saved:
        check(saved)
    hvd.save_checkpoint(state, f"{{folder}}/state")
    assert os.listdir(folder) == ["state"] and len(os.listdir(f"{{folder}}/state")) == 2
report(steps)
"""
    steps = run(2, program).results[0]
    assert steps == sorted(steps) and set(steps) == {int(before != "nothing"), 2}


def test_what_cannot_be_saved_or_loaded_raises_on_every_rank(run):
    (run.work / "data").mkdir()
    (run.work / "data" / "precious").touch()
    (run.work / "state").mkdir()
    program = """
assert hvd.load_checkpoint("state") is None
state = train(*build(fully_shard), range(1))
hvd.save_checkpoint(state, "state")
partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
own_mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]
stage = DTensor.from_local(torch.full((2,), RANK + 1.0), own_mesh)
unfit = [None if RANK else state, partial, stage, [state, lambda: 0]]
for value, path in [(state, "data"), *((each, "state") for each in unfit)]:
    with raises(Exception):
        hvd.save_checkpoint(value, path)
check(hvd.load_checkpoint("state"))
dist.barrier()
for each in Path("state").glob("*/__1_0.distcp") if RANK == 0 else ():
    each.unlink()
dist.barrier()
with raises(OSError, "rank 1 cannot load"):
    hvd.load_checkpoint("state")
"""
    run(2, program)
    assert os.listdir(run.work / "data") == ["precious"]
