"""Kills, freezes and adds ranks at random. TEST_FAULTS and TEST_SEED choose a longer run."""

import contextlib
import os
import random
import signal
from pathlib import Path

import pytest

from support import framework_variables
from support.training import IMPATIENT, SHARDED_TRAINER

SIZE = 4


def resources(pid):
    files = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.append(os.readlink(path))
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {
        "descriptors": len(files),
        "segments": len({line.split()[4] for line in maps if "/memfd:" in line}),
        "segment descriptors": sum("memfd:" in file for file in files),
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "children": len(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()),
    }


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("between_ranks", "faults"), [("memory", 14), ("gloo", 4), ("shards", 6)])
def test_training_outlasts_random_faults(training, between_ranks, faults):
    faults = int(os.environ.get("TEST_FAULTS", faults))
    chance = random.Random(int(os.environ.get("TEST_SEED", 9)))
    variables = {}
    if between_ranks == "gloo":
        variables = {"TEST_NODE_EACH": 1, **framework_variables("torch")}
    if between_ranks == "shards":  # two faults at once may take both copies of one
        variables = {"HPCDL_ELASTIC_CHECKPOINT": "state", "HPCDL_ELASTIC_CHECKPOINT_SECONDS": 1}
        variables.update(command=SHARDED_TRAINER, **framework_variables("torch"))
    slots = SIZE
    training.offer(f"localhost:{slots}")
    training.start("--min-np 1 --host-discovery-script discover", **IMPATIENT, **variables)
    members = training.world(SIZE)

    def in_use():
        first = training.published()[members[0]]
        return [
            resources(first["pid"]),
            resources(first["agent"]),
            resources(training.launcher.pid),
        ]

    def harm(worker, phase):
        number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        delay = chance.uniform(0, 0.03 if phase == "recovery" else 0.003)
        training.order(worker, phase=phase, signal=number, delay=delay)

    at_start, done = in_use(), 0
    while done < faults or len(members) < SIZE:
        # Late on, rank 0 is spared: only a process that has seen many worlds shows a leak.
        targets = members[1:] if 2 * done > faults else members
        harmed = chance.sample(targets, min(chance.choice([1, 2]), len(members) - 1))
        harmed = harmed if done < faults else []
        for worker in harmed[1:]:
            harm(worker, "recovery")
        for worker in harmed[:1]:
            harm(worker, chance.choice(["collective", "commit"]))
        size = len(members) - len(harmed)
        added = SIZE - size if size < 3 or chance.random() < 0.5 else 0
        slots += added  # a failed slot stays barred
        training.offer(f"localhost:{slots}")
        survivors = [worker for worker in members if worker not in harmed]
        members = training.world(size + added, without=harmed)
        assert members[:size] == survivors
        done += len(harmed) + bool(added)

    def nothing_has_leaked():
        pairs = zip(in_use(), at_start)
        # The last world's side channel stays until the next shutdown, and Gloo's transfers get
        # threads as they need them.
        spare = {"descriptors": SIZE + 1, "threads": 2 * SIZE if between_ranks == "gloo" else 0}
        return all(now[k] <= then[k] + spare.get(k, 0) for now, then in pairs for k in now)

    try:
        training.wait_until(nothing_has_leaked, seconds=30)
    finally:
        print(f"{done} faults; at the start {at_start}, at the end {in_use()}")
    training.finish(SIZE)
    assert "Traceback" not in training.log, training.log
    assert not list(training.folder.glob("tmp/hpcdl-*"))
