"""What the timeline adds to the deep step, which has the most operations a second."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from ..plan import TIMELINE, Plan
from ..pytorch.libraries import Hpcdl
from ..pytorch.models import model_and_batches
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..timing import Contender, WrongResultError, race

# A timeline is written in the background, so a trial runs from its start until its file is whole.
_STEPS, _QUICK_STEPS = 30, 2


def time_timeline(team: Hpcdl, plan: Plan, folder: Path) -> dict[Contender, list[float]]:
    model, batches = model_and_batches("deep", team.size, plan.device)
    trainers = checked_trainers(model, batches, [team], team)
    ((who, trainer),) = trainers.items()
    steps, path = _QUICK_STEPS if plan.quick else _STEPS, folder / "timeline.json"

    def run(recorded: bool) -> None:
        if recorded and team.rank == 0:
            team.hvd.start_timeline(path)
        team.barrier()
        for _ in range(steps):
            step(trainer, batches[team.rank])
        if recorded and team.rank == 0:
            team.hvd.stop_timeline()

    calls = {who: partial(run, False), Contender(TIMELINE, who.form): partial(run, True)}
    seconds = race(calls, team, plan.pace)
    verify_replicas(trainers, team)
    if team.rank == 0:
        written = sum(event.get("name") == "ALLREDUCE" for event in json.loads(path.read_text()))
        if written < steps * len(list(model.parameters())):
            raise WrongResultError(f"the timeline has only {written} allreduces of {steps} steps")
    return {who: [each / steps for each in trials] for who, trials in seconds.items()}
