"""Counts how often each sample is used. After three steps it waits for a fault."""

import json
import os
import time
from pathlib import Path

import numpy as np

import hpcdl
from hpcdl import elastic

SAMPLES = 60


@elastic.run
def train(state):
    for batch, index in enumerate(state.sampler):
        state.uses += hpcdl.allreduce(np.bincount([index], minlength=SAMPLES), op=hpcdl.Sum)
        state.sampler.record_batch(batch, 1)
        state.steps.append([int(os.environ.get("SLURM_RESTART_COUNT", 0)), hpcdl.size()])
        state.commit()
        while len(state.steps) == 3 and batch == 2:
            print("dawdling", flush=True)
            time.sleep(0.2)
            state.commit()
    while Path("hold").exists():
        time.sleep(0.2)
    if hpcdl.rank() == 0:
        Path("result").write_text(json.dumps({"uses": state.uses.tolist(), "steps": state.steps}))


hpcdl.init()
sampler = elastic.ElasticSampler(range(SAMPLES))
train(elastic.ObjectState(sampler=sampler, uses=np.zeros(SAMPLES, int), steps=[]))
