"""The benchmark's own safeguards: it times only right answers, and fairly."""

import importlib.util
import mmap
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hpcdl.bench import job, launchers
from hpcdl.bench.request import Request
from hpcdl.bench.worker import timing
from hpcdl.bench.worker.plan import COLLECTIVES, Plan
from hpcdl.bench.worker.pytorch.allreduce import time_allreduce
from hpcdl.bench.worker.pytorch.libraries import Collective, Library, local_trainer
from hpcdl.bench.worker.pytorch.memory import init_and_measure_memory
from hpcdl.bench.worker.pytorch.models import DistilGpt2
from hpcdl.bench.worker.pytorch.training import time_training
from hpcdl.bench.worker.studies.collectives import time_collective
from hpcdl.bench.worker.studies.reductions import time_reductions
from hpcdl.bench.worker.timing import (
    SingleCalls,
    Trial,
    Variant,
    WrongResultError,
    fastest_forms,
    time_interleaved,
)

from support import conda_prefix, require

PLAN = Plan(ranks=2, sizes_bytes=[], models=[], trials=3, trial_seconds=1e-4, libraries=[])


class Idler(Library):
    """Claims to be one of two ranks, and never communicates."""

    name, rank, size = "idler", 0, 2

    def barrier(self):
        pass

    def maximum(self, values):
        return list(values)

    def allreduce_forms(self, tensor):
        return {"nothing": lambda: None}

    def collective_forms(self, kind, source):
        return {"nothing": Collective(lambda: source + 1, source)}

    def training_forms(self, new_model):
        return {"nothing": local_trainer(new_model())}


def test_a_wrong_sum_is_not_timed():
    with pytest.raises(WrongResultError, match=r"idler .* summed 4 B wrongly"):
        time_allreduce(4, [Idler()], Idler(), PLAN)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_wrong_collective_is_not_timed(kind):
    with pytest.raises(WrongResultError, match=f"idler .* wrong {kind}"):
        time_collective(kind, 64, [Idler()], Idler(), PLAN)


def test_a_wrong_reduction_is_not_timed():
    world = Idler()
    world.hvd = SimpleNamespace(allreduce_=lambda tensor, op: None, Sum=1, Adasum=2)
    with pytest.raises(WrongResultError, match="float32 wrongly"):
        time_reductions(64, world, PLAN)


def test_distilgpt2_has_the_published_number_of_parameters():
    with torch.device("meta"):
        assert sum(each.numel() for each in DistilGpt2().parameters()) == 81_912_576


def test_slow_cases_end_early_and_drop_only_a_librarys_own_slower_forms(monkeypatch):
    monkeypatch.setattr(timing, "_time_loop", lambda call, count, _: Trial(call() * count, call()))
    calls = {
        Variant("a", "fast"): lambda: 1.0,
        Variant("a", "slow"): lambda: 2.0,
        Variant("b", "slowest"): lambda: 3.0,
    }
    plan = replace(PLAN, trials=25, trial_seconds=0.025, case_seconds=20)
    assert time_interleaved(calls, Idler(), plan) == {
        Variant("a", "fast"): [1.0] * 7,
        Variant("b", "slowest"): [3.0] * 7,
    }


@pytest.mark.parametrize("model", ["deep", "tiny"])
def test_unaveraged_gradients_are_not_timed(model):
    with pytest.raises(WrongResultError, match=r"idler .* other gradients"):
        time_training(model, [Idler()], Idler(), PLAN)


def test_trials_interleave():
    calls = []
    variants = {Variant(name, ""): lambda name=name: calls.append(name) for name in "ab"}
    seconds = time_interleaved(variants, Idler(), replace(PLAN, trials=10))
    assert [len(trials) for trials in seconds.values()] == [10, 10]
    assert sum(one != following for one, following in zip(calls, calls[1:])) >= 10


def test_a_trial_is_the_median_of_each_calls_slowest_rank(monkeypatch):
    now, own, peers = [0], iter([1, 5, 900]), [7, 2, 3]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    work = SingleCalls(lambda: spend(next(own)), lambda: spend(1000), lambda: spend(500))
    world = SimpleNamespace(maximum=lambda values: list(map(max, values, [0, *peers])))
    assert timing._time_singly(work, 3, world) == Trial(elapsed=6906, call_seconds=7)


def test_each_call_has_fresh_input_and_its_own_librarys_barriers():
    events = []

    class Noting(Idler):
        def __init__(self, name):
            self.name = name

        def barrier(self):
            events.append(self.name.upper())

        def collective_forms(self, kind, source):
            own = source.clone()  # Like MPI's allgather in place

            def call():
                events.append(self.name if own.all() else "stale")
                result = own.clone()
                own.zero_()
                return result

            return {"": Collective(call, own)}

    time_collective("broadcast", 64, [Noting("a"), Noting("b")], Idler(), PLAN)
    assert re.fullmatch("ab(AaA|BbB){6,}ab", "".join(events))  # Checked before and after


def test_a_library_is_credited_with_its_best_median():
    seconds = {Variant("a", "lucky once"): [1, 5, 6], Variant("a", "steady"): [2, 3, 9]}
    best = fastest_forms(seconds)["a"]
    assert (best["form"], best["seconds"]) == ("steady", 3)


def test_memory_counts_shared_pages_and_a_passing_copy():
    class Spendthrift(Idler):
        def init(self):
            self.segment = mmap.mmap(-1, 16 << 20)
            torch.frombuffer(self.segment, dtype=torch.uint8).fill_(1)

        def allreduce_forms(self, tensor):
            return {"copy": tensor.clone}

    usage = init_and_measure_memory(Spendthrift(), 64 << 20)
    assert usage["shared_mapped_bytes"] == 16 << 20
    assert 70 << 20 < usage["extra_peak_bytes"] < 128 << 20


@pytest.mark.parametrize("mpi", ["mvapich", "openmpi"])
def test_mpi4py_starts_on_other_mpis(mpi, tmp_path, monkeypatch):
    for name, value in {
        "UCX_TLS": "self,sm",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
    }.items():
        monkeypatch.setenv(name, value)  # on one host, no MPI needs to probe the networks
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    launchers.for_mpi4py(Request(2, [], [], [], mpi_home=conda_prefix(mpi)), tmp_path)


def test_a_failed_or_stalled_job_gives_its_cause(monkeypatch):
    launcher = job.Launcher("python", [sys.executable], job.rank_environment())
    with pytest.raises(job.BenchError, match="ValueError: the cause"):
        launcher.probe("raise ValueError('the cause')")
    monkeypatch.setattr(job, "_PROBE_SECONDS", 0.1)
    with pytest.raises(job.BenchError, match="no progress"):
        launcher.probe("import time; time.sleep(600)")
