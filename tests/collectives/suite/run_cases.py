"""Runs every case on this rank, and reports how each went."""

import importlib
import os
import traceback

from front_ends import FRONT_ENDS
from harness import init, report
from world import CASES, World

import hpcdl

TOPICS = ("reductions", "movement", "forms", "sizes", "messages", "matching", "mismatches")
TOPICS += ("process_sets", "joining", "sharing", "adasum", "economy", "properties")


def main():
    for topic in TOPICS:
        importlib.import_module(topic)
    front = FRONT_ENDS[os.environ["TEST_FRONT_END"]]()
    init()
    world = World(front)
    only = os.environ.get("TEST_CASES", "")
    names = [name for name, (_, applies) in CASES.items() if only in name and applies(world)]
    index = 0
    while index < len(names):
        report({"case": names[index], "state": "started"})
        try:
            CASES[names[index]][0](world)
            hpcdl.allreduce(0, name="end of case")
        except Exception as error:
            followed = "called abort('case failed')" in str(error)
            state = "interrupted" if followed else "failed"
            report({"case": names[index], "state": state, "error": traceback.format_exc()})
            # The other ranks may be anywhere in the case, so all start afresh.
            hpcdl.abort("case failed")
            init()
            index = int(hpcdl.allreduce(index, op=hpcdl.Max))
        else:
            report({"case": names[index], "state": "passed"})
        index += 1


main()
