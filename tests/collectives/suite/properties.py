"""Seeded random programs: any mix of operations, sets and orders gives NumPy's results."""

import os
import random

import numpy as np

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import case

SEEDS = range(int(os.environ.get("TEST_SEEDS", "3")))


def random_operation(world, plan, process_set, name):
    """Returns how to submit it and what to expect. All ranks draw the same from `plan`."""
    api, members = world.api, process_set.ranks
    place = members.index(world.rank)
    kind = plan.choice(["allreduce"] * 3 + ["reducescatter", "allgather", "broadcast", "alltoall"])
    dtype = plan.choice(world.front.dtypes)
    op = plan.choice(reference.ops_for(dtype))
    rest = [plan.choice([0, 1, 2, 3, 5, 8, 13]) for _ in range(plan.randrange(3))]
    rows = [plan.choice([0, 1, 2, 7, 64, plan.randrange(300)]) for _ in members]
    splits = [[plan.randint(0, count // len(members)) for _ in members] for count in rows]
    if kind not in ("allgather", "alltoall"):
        rows = rows[:1] * len(members)
    seed, root = plan.getrandbits(32), plan.randrange(len(members))
    parts = [reference.sample(at, (count, *rest), dtype, seed) for at, count in enumerate(rows)]

    if kind == "allgather":
        options, expected = {}, np.concatenate(parts)
    elif kind == "broadcast":
        options, expected = {"root_rank": members[root]}, parts[root]
    elif kind == "alltoall":
        options, expected = {"splits": splits[place]}, reference.dealt(parts, splits, place)
    else:
        post = 1.0 if dtype == "bool" else plan.choice([1.0, 1.0, 0.5])
        options = {"op": world.op(op), "postscale_factor": post}
        expected = reference.reduce(parts, dtype, op, 1.0, post)
        if kind == "reducescatter":
            expected = reference.share(expected, place, len(members))
    in_place = kind in ("allreduce", "broadcast") and world.front.in_place and plan.random() < 0.5
    call = getattr(api, f"{kind}_async{'_' * in_place}")

    def submit():
        mine = world.tensor(parts[place], dtype)
        return call(mine, name=name, process_set=process_set, **options)

    def check(result):
        rounded = op == "Average" and "op" in options
        output = result[0] if kind == "alltoall" else result
        world.check(output, expected, dtype, rounded=rounded, note=f"{name}: {kind} {op} {members}")

    return submit, check


def run_program(world, seed, sets):
    program = []
    for index in range(40):
        name = f"seed {seed}, operation {index}"
        plan = random.Random(name)
        process_set = plan.choice(sets)
        if process_set.included():
            program.append(random_operation(world, plan, process_set, name))
    own = random.Random(f"{seed} {world.rank}")
    for _ in range(2):  # the second time from the cache
        own.shuffle(program)
        pending = [(submit(), check) for submit, check in program]
        own.shuffle(pending)
        for handle, check in pending:
            check(world.api.synchronize(handle))


@case()
def random_programs(world):
    for seed in SEEDS:
        run_program(world, seed, [world.api.global_process_set])


@case(ranks=2)
def random_programs_on_overlapping_sets(world):
    for seed in SEEDS:
        plan = random.Random(seed)
        drawn = [plan.sample(world.ranks, plan.randint(1, world.last)) for _ in range(5)]
        with world.process_sets(*sorted({tuple(sorted(ranks)) for ranks in drawn})) as sets:
            run_program(world, seed, [world.api.global_process_set, *sets])
