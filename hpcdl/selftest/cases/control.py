"""torch's own library, with no data through hpcdl. If it fails, the machine is at fault."""

from __future__ import annotations

from hpcdl.doctor.preflight.collective_rank import through_torch
from hpcdl.selftest.cases.world import World, case


@case(any_size=True)
def an_allreduce_through_torch(world: World) -> None:
    through_torch(world.front.device.partition(":")[0], world.size, lambda _: None)
