"""What every case is given: this rank's view of the job, data, and checks."""

import contextlib
import hashlib

import numpy as np
import reference

import hpcdl
from hpcdl.common import settings
from hpcdl.runtime import session

WINDOW_BYTES = 2 << 20
CASES = {}


def case(function=None, *, ranks=1, when=lambda world: True):
    """Adds a case to the suite, for jobs of at least so many ranks."""
    if function is None:
        return lambda function: case(function, ranks=ranks, when=when)
    name = f"{function.__module__}.{function.__name__}"
    CASES[name] = function, lambda world: world.size >= ranks and when(world)
    return function


def mutable(world):
    return world.front.in_place


def on_cpu(world):
    return not getattr(world.front, "on_gpu", False)


def without_nccl(world):
    return on_cpu(world) or not hpcdl.nccl_built()


class World:
    def __init__(self, front):
        self.front, self.api = front, front.api
        self.rank, self.size = hpcdl.rank(), hpcdl.size()
        self.ranks = range(self.size)
        self.last = self.size - 1
        self.chunk_bytes = settings.CHUNK_BYTES.get()

    def op(self, name):
        return getattr(self.api, name)

    def nearest(self, dtype):
        """This dtype, or a stand-in if the framework lacks it."""
        stand_ins = {"int16": "int32", "complex64": "float32", "complex128": "float64"}
        return dtype if dtype in self.front.dtypes else stand_ins[dtype]

    def tensor(self, values, dtype="float32"):
        return self.front.tensor(values, dtype)

    def inputs(self, shape, dtype="float32", seed=0):
        """This rank's tensor, and all ranks' values. `shape` may be a function of the rank."""
        parts = [
            reference.sample(rank, shape(rank) if callable(shape) else shape, dtype, seed)
            for rank in self.ranks
        ]
        return self.tensor(parts[self.rank], dtype), parts

    def check(self, tensor, expected, dtype="float32", *, rounded=False, note=""):
        actual, expected = self.front.values(tensor), np.asarray(expected)
        label = f"{dtype} {expected.shape} {note}"
        assert self.front.dtype(tensor) == dtype, f"{label}: got {self.front.dtype(tensor)}"
        assert actual.shape == expected.shape, f"{label}: got shape {actual.shape}"
        if not np.array_equal(actual, expected):
            assert actual.dtype.kind in "fc", f"{label}: {actual} != {expected}"
            tolerance = reference.tolerance(dtype) if rounded else 0
            # NCCL adds 16-bit floats in 16 bits, so terms that cancel leave their errors.
            slack = 0 if without_nccl(self) or "16" not in dtype else 4 * tolerance
            wide = actual.astype(np.promote_types(actual.dtype, np.float64))
            close = np.isclose(wide, expected, tolerance, atol=slack, equal_nan=True)
            assert close.all(), f"{label}: {actual[~close]} != {expected[~close]}"

    def check_reduced(self, tensor, parts, dtype="float32", op="Sum", *factors):
        expected = reference.reduce(parts, dtype, op, *factors)
        rounded = op == "Average" or bool(factors)
        self.check(tensor, expected, dtype, rounded=rounded, note=f"{op} {factors}")

    def adasum(self, parts, ranks=None):
        """Where there is NCCL, GPU tensors are first averaged on each node."""
        nodes = {}
        for rank, part in zip(ranks or self.ranks, parts):
            nodes.setdefault(rank if without_nccl(self) else session.active.hosts[rank], []).append(
                part
            )
        return reference.adasum([np.mean(node, 0, np.float64) for node in nodes.values()])

    def check_usable(self):
        mine, parts = self.inputs((5,))
        self.check_reduced(self.api.allreduce(mine, op=self.api.Sum), parts)

    def check_same_everywhere(self, array, note=""):
        digest = np.frombuffer(hashlib.sha256(array.tobytes()).digest(), np.uint8)
        assert (hpcdl.allgather(digest[None]) == digest).all(), f"the ranks' bits differ: {note}"

    @contextlib.contextmanager
    def process_sets(self, *rank_lists):
        sets = [self.api.add_process_set(ranks) for ranks in rank_lists]
        yield sets
        for process_set in sets:
            assert self.api.remove_process_set(process_set)

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that afterwards says how far each of the engine's counters rose."""
        before, rise = session.active.engine.counters(), {}
        yield rise
        rise.update(
            {key: now - before[key] for key, now in session.active.engine.counters().items()}
        )
