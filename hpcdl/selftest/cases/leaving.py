"""A rank that is done before its peers."""

from __future__ import annotations

import hpcdl
from hpcdl.selftest.cases.world import World, case

_DELAYS = 8  # about a second, which is longer than a rank takes to leave


@case(ranks=2, any_size=True)
def a_rank_that_leaves_first_has_delivered_its_data(world: World) -> None:
    world.check_usable()
    mine, parts = world.inputs((1000,))
    for _ in range(_DELAYS if world.rank > 0 else 0):
        world.front.delay()
    result = world.api.broadcast(mine, 0)
    if world.rank > 0:
        world.check(result, parts[0])
    hpcdl.shutdown()
    hpcdl.init()
    world.check_usable()
