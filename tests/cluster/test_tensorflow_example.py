"""TensorFlow from `module load` to a job on two real Slurm nodes."""

import re
import shutil

import pytest

from support import ROOT, conda_prefix, framework_variables

pytestmark = pytest.mark.slow


def test_module_load_then_submit_trains_resnet50(cluster, tmp_path):
    variables = framework_variables("tensorflow")
    cluster.hpcdl("modules", "install", tmp_path / "modules", "--framework=tensorflow")
    shutil.copytree(ROOT / "examples", cluster.directory / "examples")
    log = cluster.with_lmod(
        """
        module load hpcdl-tensorflow
        hpcdl submit -N 2 --mpi-home "$1" --wait -- \
            python examples/tensorflow_synthetic_benchmark.py --model ResNet50 --batch-size 2 \
            --image-size 32 --num-warmup-batches 1 --num-batches-per-iter 1 --num-iters 2
        """,
        conda_prefix("mvapich"),
        MODULEPATH=tmp_path / "modules",
        **variables,
    ).stdout
    assert "ResNet50, 25,636,712 parameters" in log and "ranks: 2, nodes: 2" in log
    each, total = map(float, re.findall(r"(?:per rank|in total): ([\d.]+)", log))
    assert total == pytest.approx(2 * each, abs=0.2) and total > 0
