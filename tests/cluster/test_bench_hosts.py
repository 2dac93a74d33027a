"""`hpcdl bench --hosts` on the test cluster."""

import importlib.util
import json
import os
import subprocess

import pytest

from support import HPCDL, ROOT, conda_prefix, require


@pytest.mark.slow
def test_two_ranks_a_node_send_no_more_between_nodes_than_one(lab, tmp_path):
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    on_login_node = [ROOT / "tests/slurm-lab", "run"]
    options = ["--quick", "--json", "--parts", "allreduce", "--sizes", "4,1MiB,16MiB"]
    options += ["--hosts", "node1,node2", "--mpi-home", conda_prefix("mpich")]
    result = subprocess.run(
        [*on_login_node, *HPCDL, "bench", *options],
        cwd=tmp_path,
        env={**os.environ, "SLURM_LAB_DIR": str(lab)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout)
    assert [list(row["speedup"]) for row in results["allreduce"]] == [["mpi4py"]] * 3
    assert [row["bytes"] for row in results["link"]] == [4, 1 << 20, 16 << 20]
    for row in results["link"]:
        sent = row["sent_by_a_node"]
        assert row["bytes"] <= sent["2"] <= sent["1"] <= row["bytes"] + 256
    assert not list(tmp_path.iterdir())
