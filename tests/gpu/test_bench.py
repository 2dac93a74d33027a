"""`hpcdl bench --device cuda`, and as much of it as runs without a GPU."""

import json
import os
import subprocess

import pytest

from support import HPCDL
from support.gpu import simulated_gpus, torch_gpus
from support.ranks import run_ranks


def bench(*options, **variables):
    command = [*HPCDL, "bench", "--quick", "--json", *options]
    env = {**os.environ, **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)


def test_bench_on_cuda():
    _, variables = torch_gpus("nccl")
    variables.pop("HPCDL_GPU_ROUTE", None)  # NCCL needs a GPU for each rank
    model = "deep" if "HPCDL_GPU_LIBRARY" in variables else "resnet50"  # too much for a CPU
    finished = bench("--device", "cuda", "--steps", model, **variables)
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)
    assert results["gpu"]["packing_seconds"] > 0
    assert results["steps"][-1]["model"] == model


@pytest.mark.slow
def test_without_a_gpu_it_says_so():
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is a GPU")
    assert "sees no GPU" in bench("--device", "cuda").stderr


@pytest.mark.slow
def test_packing_on_the_simulated_gpu():
    program = """
        from types import SimpleNamespace
        import torch, torch_on_simulated_gpu
        from hpcdl.bench.worker.pytorch import models, packing

        assert sum(each.numel() for each in models.resnet50().parameters()) == 25_557_032
        packing.PACKED_BYTES = 80_000
        torch.cuda.get_device_name = lambda: "simulated"
        packing._gpu_seconds = lambda call: len(call())
        hpcdl.init()
        report(packing.time_packing(torch.device("cpu"), 1))
    """
    facts = run_ranks(2, program, env=simulated_gpus("nccl")).results[0]
    assert (facts["route"], facts["packing_seconds"]) == ("nccl", 200)
