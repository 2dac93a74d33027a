"""PyTorch jobs that lose and gain ranks. The programs compare themselves with one process."""

import re
import shutil

import pytest

from support import ROOT
from support.gpu import torch_gpus

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cpu", "cuda staged", "cuda nccl"])
def test_adasum_goes_from_4_ranks_to_3_to_5_and_failed_steps_leave_no_trace(jobs, device):
    """In one job, since importing torch is most of the cost."""
    kind, _, route = device.partition(" ")
    variables = torch_gpus(route)[1] if route else {}
    jobs.run("-np 4 --min-np 1 --slots", "torch_training.py", TEST_DEVICE=kind, **variables)
    results = jobs.results("4 to 3 to 5")
    assert len(results) == 5 and all(each == results[0] for each in results), jobs.output()
    assert results[0][:8] == [4, 4, 4, 3, 3, 3, 3, 3] and results[0][-1] == 5

    for name in ("adam", "accumulating", "summing", "seldom", "large", "sharded", "adasum"):
        assert len(jobs.results(name)) == 3, jobs.output()
        assert len(list(jobs.folder.glob(f"event.{name}.*"))) == (3 if name == "large" else 5)
    assert jobs.results("to two") == [[3] * 5 + [2] * 3] * 2, jobs.output()
    assert jobs.results("to one") == [[2] * 5 + [1] * 3], jobs.output()


def test_horovods_failing_command_trains(jobs):
    shutil.copy(ROOT / "examples" / "pytorch_digits.py", jobs.folder)
    source = (ROOT / "examples" / "pytorch_elastic_digits.py").read_text()
    source = source.replace("hpcdl.torch", "horovod.torch").replace("default=15", "default=6")
    (jobs.folder / "train.py").write_text(source)
    command = "horovodrun --gloo -np 2 -H localhost:2 python train.py --use-adasum"
    output = jobs.finish(jobs.start(*command.split()))
    assert float(re.search(r"test accuracy: ([\d.]+)", output)[1]) > 0.9
