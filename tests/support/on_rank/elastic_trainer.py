"""Trains on NumPy until a file `finish` appears, and does to itself what `fault.WORKER` says."""

import ctypes
import hashlib
import json
import os
import socket
import threading
import time
from pathlib import Path

import numpy as np

import hpcdl
from hpcdl import elastic

WORKER = os.environ["HPCDL_WORKER"]
SAMPLES, BATCH = 101, 3
FEATURES = np.random.default_rng(0).integers(0, 1000, (SAMPLES, 5000)).astype(np.float64)
if "TEST_NODE_EACH" in os.environ:
    os.environ["HPCDL_HOSTNAME"] = f"node{int(WORKER) // int(os.environ['TEST_NODE_EACH'])}"
    # sitecustomize freezes the import's garbage, which holds the importing frames. If those were
    # init()'s, the first engine would pass for a leak.
    import torch  # noqa: F401


def suffer(phase):
    order = Path(f"fault.{WORKER}")
    fault = json.loads(order.read_text()) if order.exists() else {}
    if fault.get("phase") != phase:
        return
    order.unlink()
    if "busy" in fault:
        ctypes.PyDLL(None).sleep(fault["busy"])  # keeps the GIL
    else:
        threading.Timer(fault["delay"], os.kill, (os.getpid(), fault["signal"])).start()


def publish(name, **facts):
    Path(f"draft.{WORKER}").write_text(json.dumps(facts))
    os.rename(f"draft.{WORKER}", f"{name}.{WORKER}")


class State(elastic.ObjectState):
    def save(self):
        super().save()
        time.sleep(0.002)  # widens the moment in which only some ranks have committed


def initialize_again():
    suffer("recovery")
    hpcdl.shutdown()
    hpcdl.init()


def train(state):
    while True:
        indices = list(state.sampler)
        for number, start in enumerate(range(0, len(indices), BATCH)):
            batch = indices[start : start + BATCH]
            suffer("collective")
            state.weights += hpcdl.allreduce(FEATURES[batch].sum(0), op=hpcdl.Sum)
            used = hpcdl.allgather(np.array(batch))
            np.add.at(state.uses, used, 1)
            state.sampler.record_batch(number, BATCH)
            state.steps += 1
            suffer("commit")
            state.commit()
            members = hpcdl.allgather(np.array([int(WORKER)])).tolist()
            where = {"pid": os.getpid(), "agent": os.getppid(), "host": socket.gethostname()}
            publish("status", members=members, steps=state.steps, **where)
        assert state.uses.min() == 1, "a sample was left out"
        assert state.uses.sum() - SAMPLES < 8, "more than padding was used twice"
        state.all_uses += state.uses
        state.uses[:] = 0
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        if hpcdl.allreduce(np.array([int(Path("finish").exists())]), op=hpcdl.Max)[0]:
            return


if __name__ == "__main__":
    hpcdl.init()
    state = State(
        weights=np.zeros(FEATURES.shape[1]),
        uses=np.zeros(SAMPLES, int),
        all_uses=np.zeros(SAMPLES, int),
        sampler=elastic.ElasticSampler(range(SAMPLES)),
        epoch=0,
        steps=0,
    )
    elastic.run_fn(train, initialize_again)(state)
    assert (state.weights == state.all_uses @ FEATURES).all(), "weights and samples disagree"
    publish("result", weights=hashlib.sha256(state.weights).hexdigest(), epochs=state.epoch)
