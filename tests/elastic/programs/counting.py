"""Elastic scenarios on NumPy alone. The first argument names one."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from faults import die, grow, once, report, stumble

import hpcdl
from hpcdl import elastic

SAMPLES, BATCH, EPOCHS = 50, 2, 2


def count_samples(state, at_step):
    """Adds up how often each epoch has used each sample, and how much padding it needed."""
    while state.epoch < EPOCHS:
        state.sampler.set_epoch(state.epoch)
        indices = list(state.sampler)
        for batch, start in enumerate(range(0, len(indices), BATCH)):
            at_step(state)
            used = np.bincount(indices[start : start + BATCH], minlength=SAMPLES)
            state.uses[state.epoch] += hpcdl.allreduce(used, op=hpcdl.Sum)
            state.sampler.record_batch(batch, BATCH)
            state.sizes.append(hpcdl.size())
            state.commit()
        state.epoch += 1
        state.commit()


def count(at_step=lambda state: None, kind=elastic.ObjectState):
    sampler = elastic.ElasticSampler(range(SAMPLES))
    state = kind(sampler=sampler, uses=np.zeros((EPOCHS, SAMPLES), int), epoch=0, sizes=[])
    resets = []
    state.register_reset_callbacks([lambda: resets.append(hpcdl.size())])
    elastic.run(count_samples)(state, at_step)
    report("count", {"uses": state.uses, "sizes": state.sizes, "resets": resets})


def lose(rank):
    def at_step(state):
        if len(state.sizes) == 3:
            state.uses += 100  # in place, and never committed
            die("lost", int(rank))
            if hpcdl.size() < 3:
                state.uses -= 100

    count(at_step)


def only_one_rank_has_the_newest_commit():
    from hpcdl.elastic import state as module

    on_any_rank = module.on_any_rank
    calls = []

    def agree_and_fail(flags, name):
        result = on_any_rank(flags, name)
        calls.append(name)
        if len(calls) == 4 and hpcdl.rank() != 2:
            while not Path("event.saved").exists():
                time.sleep(0.01)
            die("lost", 1)
            hpcdl.barrier()
        return result

    def at_step(state):
        if len(state.sizes) == 4:
            once("saved")

    module.on_any_rank = agree_and_fail
    count(at_step)


def source_dies_in_a_sync():
    class Dying(elastic.ObjectState):
        def _bcast(self, obj, root_rank=0):
            if len(self.sizes) == 3 and hpcdl.size() == 3:
                die("lost", 0)  # the sampler has been sent, and the rest has not
            return hpcdl.broadcast_object(obj, root_rank)

        def __init__(self, **values):
            super().__init__(self._bcast, **values)

    count(lambda state: len(state.sizes) == 2 and grow(3, 3), Dying)


def every_holder_dies():
    def at_step(state):
        if len(state.sizes) == 2 and once("growing"):
            grow(2, 2)

    class Dying(elastic.ObjectState):
        def sync(self):
            if hpcdl.size() == 2:
                die("lost", 0)
            super().sync()

    count(at_step, Dying)


def killed_for_good():
    def at_step(state):
        if len(state.sizes) == 5 and os.environ.get("KILL"):
            hpcdl.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    count(at_step)


def warned():
    def at_step(state):
        if len(state.sizes) >= 5:
            Path(os.environ["HPCDL_WARNING_FILE"]).write_text("warned")
            time.sleep(0.3)

    count(at_step)


def broadcast_before_the_function():
    def at_step(state):
        if len(state.sizes) == 2 and once("growing"):
            Path("hosts").write_text("localhost:2")
            while True:
                state.check_host_updates()
                time.sleep(0.01)

    hpcdl.broadcast(np.ones(1), 0)
    count(at_step)


def mismatch():
    count(lambda state: hpcdl.allreduce(np.zeros(1 + hpcdl.rank())))


def fails_every_time():
    def at_step(state):
        print("attempt", flush=True)
        hpcdl.barrier()
        raise hpcdl.HorovodInternalError("no luck")

    count(at_step)


def uneven():
    @elastic.run
    def train(state):
        while state.steps < (2 if first == 0 else 4):
            state.steps += 1
            state.commit()

    first, state = hpcdl.rank(), elastic.ObjectState(steps=0)
    train(state)
    report("steps", state.steps)


def rank_0_dies_in_its_last_lines():
    @elastic.run
    def train(state):
        die("lost", 0)
        if hpcdl.rank() == 0:
            report("saved", hpcdl.size())

    train(elastic.ObjectState())


def process_sets():
    pair = hpcdl.add_process_set([0, 1])
    totals = []

    def at_step(state):
        if pair.included():
            totals.append(int(hpcdl.allreduce(np.ones(1), op=hpcdl.Sum, process_set=pair)[0]))
        if len(state.sizes) == 2:
            stumble("stumbled", 1)
            grow(4, 4)

    count(at_step)
    report("totals", sorted(set(totals)))


hpcdl.init()
globals()[sys.argv[1]](*sys.argv[2:])
