"""What the timeline adds to the deep step."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from ..plan import TIMELINE, Plan
from ..pytorch.libraries import Hpcdl
from ..pytorch.models import model_and_batches
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..timing import Variant, WrongResultError, time_interleaved

# A timeline is written in the background, so a trial runs from its start until its file is whole.
_STEPS, _QUICK_STEPS = 30, 2


def time_timeline(world: Hpcdl, plan: Plan, folder: Path) -> dict[Variant, list[float]]:
    model, batches = model_and_batches("deep", plan)
    trainers = checked_trainers(model, batches, [world], world)
    ((who, trainer),) = trainers.items()
    steps, path = _QUICK_STEPS if plan.quick else _STEPS, folder / "timeline.json"

    def run(recorded: bool) -> None:
        if recorded and world.rank == 0:
            world.hvd.start_timeline(path)
        world.barrier()
        for _ in range(steps):
            step(trainer, batches[world.rank])
        if recorded and world.rank == 0:
            world.hvd.stop_timeline()

    calls = {who: partial(run, False), Variant(TIMELINE, who.form): partial(run, True)}
    seconds = time_interleaved(calls, world, plan)
    verify_replicas(trainers, world)
    if world.rank == 0:
        written = sum(event.get("name") == "ALLREDUCE" for event in json.loads(path.read_text()))
        if written < 2 * steps:  # A step has at least a vote and a bucket.
            raise WrongResultError(f"the timeline has only {written} allreduces of {steps} steps")
    return {who: [each / steps for each in trials] for who, trials in seconds.items()}
