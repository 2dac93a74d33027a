"""`hpcdl bench --hosts` on the test cluster."""

import importlib.util
import json

from support import HPCDL, conda_prefix, require
from support.slurm import SLURM_LAB, on_lab


@on_lab()
def test_two_ranks_a_node_send_no_more_between_nodes_than_one(cluster):
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    options = ["--quick", "--json", "--parts", "allreduce", "--sizes", "4,1MiB,16MiB"]
    options += ["--hosts", "node1,node2", "--mpi-home", conda_prefix("mpich")]
    result = cluster.run(SLURM_LAB, "run", *HPCDL, "bench", *options)
    results = json.loads(result.stdout)
    assert [list(row["speedup"]) for row in results["allreduce"]] == [["mpi4py"]] * 3
    assert [row["bytes"] for row in results["link"]] == [4, 1 << 20, 16 << 20]
    for row in results["link"]:
        sent = row["sent_by_a_node"]
        assert row["bytes"] <= sent["2"] <= sent["1"] <= row["bytes"] + 256
    assert not list(cluster.directory.iterdir())
