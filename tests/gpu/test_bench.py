"""`hpcdl bench --device cuda`, and as much of it as runs without a GPU."""

import json
import subprocess

import pytest

from support import HPCDL
from support.gpu import real_gpus, simulated_gpus
from support.ranks import run_ranks


def bench(*options):
    command = [*HPCDL, "bench", "--quick", "--json", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def test_bench_on_cuda():
    real_gpus("staged")
    results = json.loads(bench("--device", "cuda").stdout)
    assert results["gpu"]["packing_seconds"] > 0
    assert results["steps"][-1]["model"] == "resnet50"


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
        from hpcdl.bench.worker import packing, resnet

        assert sum(each.numel() for each in resnet.resnet50().parameters()) == 25_557_032
        packing.PACKED_BYTES = 80_000
        torch.cuda.get_device_name = lambda: "simulated"
        packing._gpu_seconds = lambda call: len(call())
        hpcdl.init()
        report(packing.time_packing(torch.device("cpu"), 1))
    """
    facts = run_ranks(2, program, env=simulated_gpus("nccl")).results[0]
    assert (facts["route"], facts["packing_seconds"]) == ("nccl", 200)
