"""The arithmetic behind the ratios, on made-up times."""

import random

import pytest

from hpcdl.bench.estimates import step_overheads
from hpcdl.bench.results import least_link_bytes
from hpcdl.bench.tuning import choose, choose_ranges, profile_lines
from hpcdl.bench.worker.plan import COLLECTIVES, MPI_COLLECTIVES
from hpcdl.cluster.sites.profiles import site_from
from hpcdl.common import settings


def timings(**trials):
    return {name: {"trials": each} for name, each in trials.items()}


def test_pairing_cancels_a_drifting_machine():
    drift = [100, 180, 120, 300, 90, 150, 210]
    found = step_overheads(
        timings(barrier=drift, hpcdl=[t + 2 for t in drift], gloo=[t + 8 for t in drift])
    )
    assert found["seconds"] == {"hpcdl": 2, "gloo": 8}
    assert found["ratio"] == {"value": 0.25, "interval": [0.25, 0.25]}


def test_there_is_no_ratio_to_an_overhead_within_the_noise():
    found = step_overheads(timings(barrier=[10] * 5, hpcdl=[11] * 5, gloo=[8, 9, 11, 12, 13]))
    assert found["ratio"] is None


def test_a_links_limit_counts_only_what_must_cross_it():
    assert {kind: least_link_bytes(kind, 800, ranks=8, nodes=4) for kind in COLLECTIVES} == {
        "allreduce": 2 * 600,  # The other nodes' shares go out, and come back reduced.
        "broadcast": 800,
        "allgather": 6 * 800,
        "reducescatter": 600,
        "alltoall": 2 * 600,  # Each of the node's two ranks has 100 B for six others.
    }


def tuned(speed_of_value, noise, seed=0):
    generator = random.Random(seed)
    case = {
        str(value): [generator.uniform(1, 1 + noise) / speed for _ in range(25)]
        for value, speed in speed_of_value.items()
    }
    return choose(list(speed_of_value), [case])["chosen"]


def test_tuning_takes_the_largest_clear_gain():
    assert tuned({256: 1, 64: 0.7, 512: 1.3, 1024: 1.15}, noise=0.1) == 512


def tuned_variables(records, folder):
    results = {"ranks": 2, "hosts": ["a", "b"], "tuning": {MPI_COLLECTIVES: choose_ranges(records)}}
    (profile := folder / "tuned.toml").write_text("\n".join(profile_lines(results)))
    assert profile.read_text().count("faster in") == len(records)
    return site_from([profile]).variables


@pytest.mark.parametrize(
    ("winners", "expected"),
    [
        ({"allreduce": "-++-", "alltoall": "++++"}, "allreduce:32KiB-512KiB,alltoall:0-"),
        ({"broadcast": "+--+"}, "broadcast:0-32KiB,broadcast:512KiB-"),
        ({"allgather": "-?~-"}, "never"),
    ],
)
def test_the_mpis_collectives_get_the_ranges_that_they_clearly_win(winners, expected, tmp_path):
    seconds = {"+": [0.5] * 7, "-": [2] * 7, "?": [0.5] * 5 + [2] * 2, "~": [0.99] * 7}
    records = [
        {"case": [kind, kib << 10], "trials": {"never": [1] * 7, "0-": seconds[mark]}}
        for kind, marks in winners.items()
        for kib, mark in zip((16, 64, 256, 1024), marks)
    ]
    assert tuned_variables(records, tmp_path) == {MPI_COLLECTIVES: expected}
    assert len(settings.mpi_ranges(expected)) == expected.count(":")


def test_too_few_passes_leave_the_choice_to_the_mpi_stack(tmp_path):
    record = {"case": ["allreduce", 1024], "trials": {"never": [1] * 3, "0-": [2] * 3}}
    assert tuned_variables([record], tmp_path) == {}


def test_tuning_keeps_the_default_against_noise_and_trifles():
    equals = dict.fromkeys([256, 64, 128, 512, 1024], 1)
    assert [tuned(equals, noise=0.5, seed=seed) for seed in range(10)] == [256] * 10
    assert tuned({256: 1, 512: 1.01}, noise=0) == 256
