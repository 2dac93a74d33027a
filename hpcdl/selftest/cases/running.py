"""Runs cases on this rank, and goes on after one that fails."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

import hpcdl
from hpcdl.selftest.cases.world import CASES, World

Report = Callable[[dict[str, Any]], None]


def run_cases(world: World, names: Sequence[str], report: Report, init: Callable[[], Any]) -> None:
    """A case is "started", and then "passed", "failed", or "interrupted" by a peer's failure."""
    names = [name for name in names if CASES[name].applies(world)]
    index = 0
    while index < len(names):
        report({"case": names[index], "state": "started"})
        try:
            facts = CASES[names[index]].run(world)
            hpcdl.allreduce(np.array(0), name="end of case")
        except Exception as error:
            state = "interrupted" if "called abort('case failed')" in str(error) else "failed"
            report({"case": names[index], "state": state, "error": traceback.format_exc()})
            # The other ranks may be anywhere in the case, so all start afresh.
            hpcdl.abort("case failed")
            init()
            index = int(hpcdl.allreduce(np.array(index), op=hpcdl.Max))
        else:
            report({"case": names[index], "state": "passed", "facts": facts})
        index += 1
