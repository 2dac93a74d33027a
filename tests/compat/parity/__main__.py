"""Runs every case, on Horovod or on hpcdl, and writes each rank's results to a folder."""

import json
import sys
from pathlib import Path

import horovod
import horovod.torch as hvd
import torch
from recording import CASES, plain, raised

sys.tracebacklimit = 0  # Horovod is a black box, so its lines stay out of the logs.
for module in ("collectives", "training", "errors", "membership"):
    __import__(module)

queries = (hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size)
results = {
    "before_init": [horovod.__version__, hvd.is_initialized(), [raised(each) for each in queries]]
}
results["before_init"] += [raised(hvd.start_timeline, "timeline.json"), raised(hvd.stop_timeline)]
hvd.init(process_sets="dynamic")
hvd.init()
for name, function in CASES.items():
    try:
        results[name] = plain(function())
    except Exception as error:
        results[name] = {"crashed": f"{type(error).__name__}: {error}"}

rank = hvd.rank()
hvd.allreduce(torch.ones(1), name="the end")
results["after_a_peer_shuts_down"] = None
if rank != 0:
    try:
        hvd.allreduce(torch.ones(1), name="never")
    except hvd.HorovodInternalError as error:
        results["after_a_peer_shuts_down"] = str(error).startswith("Horovod has been shut down")
hvd.shutdown()
hvd.shutdown()
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps({"from": horovod.__file__, **results}))
