import re

import pytest

from support import ROOT

EXAMPLE = ROOT / "examples" / "pytorch_synthetic_benchmark.py"
TINY = ["--batch-size=2", "--image-size=32", "--num-warmup-batches=0", "--num-batches-per-iter=1"]


@pytest.mark.slow
def test_it_reports_the_rate_of_a_real_resnet(run_examples):
    resnet50, resnet18 = run_examples(
        [EXAMPLE, "--model", "resnet50", "--num-iters", 2, *TINY],
        [
            EXAMPLE,
            "--model",
            "resnet18",
            "--num-iters",
            1,
            "--fp16-allreduce",
            "--use-adasum",
            *TINY,
        ],
    )
    assert "25,557,032 parameters" in resnet50 and "11,689,512 parameters" in resnet18
    for output in (resnet50, resnet18):
        each, total = map(float, re.findall(r"(?:per rank|in total): ([\d.]+)", output))
        assert total == pytest.approx(2 * each, abs=0.2) and "nan" not in output
