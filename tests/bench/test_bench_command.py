"""`hpcdl bench` runs and reports. No test judges a time."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from rich.console import Console

from hpcdl.bench.tables import render
from hpcdl.cli.bench import command

from support import HPCDL, conda_prefix, framework_variables, require


def bench(*words, **options):
    result = subprocess.run(
        [*HPCDL, "bench", "--quick", *map(str, words)],
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_peer_is_measured_in_one_run():
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    output = bench(
        *("--json", "--sizes", "4,1MiB", "--steps", "deep"),
        *("--mpi-home", conda_prefix("mpich")),
        *("--horovod-python", conda_prefix("horovod") / "bin/python"),
    )
    results = json.loads(output)
    assert results["absent"] == {}
    assert set(results["versions"]) == {"hpcdl", "horovod", "gloo", "mpi4py"}
    assert [row["bytes"] for row in results["allreduce"]] == [4, 1 << 20]
    for row in results["allreduce"]:
        seconds = {name: timing["seconds"] for name, timing in row["timings"].items()}
        assert seconds["copy"] > 0
        assert row["speedup"] == {
            peer: seconds[peer] / seconds["hpcdl"] for peer in ("horovod", "gloo", "mpi4py")
        }
    (step,) = results["steps"]
    assert set(step["speedup"]) == {"horovod", "gloo"}
    assert {"no_communication", "horovod_no_communication"} < set(step["timings"])
    assert results["memory"]["tensor_bytes"] == 1 << 20
    assert results["memory"]["extra_peak_bytes"] > 0


@pytest.mark.slow
def test_tensorflow_steps_are_measured_beside_the_multi_worker_strategy():
    module = {**os.environ, **framework_variables("tensorflow"), "HPCDL_FRAMEWORK": "tensorflow"}
    results = json.loads(bench("--json", "--steps", "deep", env=module))
    (step,) = results["steps"]
    seconds = {name: timing["seconds"] for name, timing in step["timings"].items()}
    assert set(seconds) == {"hpcdl", "multiworker", "no_communication"}
    assert step["speedup"] == {"multiworker": seconds["multiworker"] / seconds["hpcdl"]}
    console = Console(record=True, width=100)
    console.print(*render(results))
    assert re.search(r"MirroredStrategy.*deep .*x", console.export_text(), re.DOTALL)


def test_the_table_says_why_peers_are_absent(tmp_path):
    broken_mpiexec = tmp_path / "mpiexec"
    broken_mpiexec.write_text("#!/bin/sh\necho out of order >&2; exit 1\n")
    broken_mpiexec.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    output = bench("--sizes", "4,1K", "--steps", "none", env={**os.environ, "PATH": path})
    for text in ("Gloo", "One copy", "1 KiB", "extra peak memory", "horovod was not measured"):
        assert text in output
    assert "out of order" in output or "mpi4py is not installed" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-np", "1"], "'-np': 1"),
        (["--sizes", "big"], "'big' is not a size"),
        (["--sizes", "4,6"], "'6' is not a positive multiple of 4"),
        (["--steps", "tall"], "'tall' is not one of wide, deep"),
        (["--peers", "nccl"], "'nccl' is not one of horovod, gloo, mpi4py"),
        (["--framework", "tensorflow", "--peers", "gloo"], "'gloo' is not one of multiworker"),
        (["--framework", "tensorflow", "--sizes", "4"], "need --framework pytorch"),
        (["--sizes", "none", "--steps", "none"], "nothing to measure"),
        (["--mpi-home", "/no/such/folder"], "does not exist"),
        (["--mpi-home", os.path.dirname(__file__)], "bin/mpiexec"),
        (["--horovod-python", "/no/such/python"], "no program /no/such/python"),
    ],
)
def test_bad_input_is_explained(words, message):
    result = CliRunner().invoke(command, words)
    assert result.exit_code == 2 and message in result.output


def test_the_command_itself_imports_no_framework():
    check = "import sys, hpcdl.cli.bench; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)
