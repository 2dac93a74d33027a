"""Coordination grows with the logarithm of the world. These tests count, and time nothing."""

import json
import math
import subprocess
import sys

import pytest

SMALL, LARGE = 4, 64


def in_a_process(source):
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def counts():
    source = f"""if True:
        import json
        from hpcdl.bench.worker.studies.scale import count_world
        print(json.dumps([count_world({SMALL}), count_world({LARGE})]))
    """
    return dict(zip((SMALL, LARGE), json.loads(in_a_process(source))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["together", "stragglers", "blocked", "one_by_one"])
def test_coordination_is_logarithmic(counts, kind):
    doublings, step = math.log2(LARGE), counts[LARGE][kind]
    # How many rounds there are depends on timing. One for each rank would be linear growth.
    assert 0 < step["rounds"] < LARGE / 2
    assert doublings <= step["messages"] <= 2 * doublings * step["rounds"]
    # No request list is longer than the whole step's in the small world.
    small_request_list = counts[SMALL][kind]["bytes"] / math.log2(SMALL)
    assert 0 < step["bytes"] <= small_request_list * doublings * step["rounds"] * 1.1


@pytest.mark.slow
def test_data_crosses_the_network_no_more_than_twice(counts):
    for size, world in counts.items():
        assert world["data"]["bytes"] == pytest.approx(2 * (1 - 1 / size) * 2**20, rel=0.01)
        assert world["data"]["messages"] <= 4 * math.log2(size)


def test_a_failing_rank_ends_its_world():
    source = """if True:
        import numpy
        from hpcdl.bench.worker.studies.thread_world import run_world
        from hpcdl.runtime.ops.operations import BLOCKING

        def program(me):
            me.meet()
            if me.rank == 2:
                raise ValueError("the cause")
            me.allreduce("loss", BLOCKING, numpy.ones(1, "float32"))

        try:
            run_world(4, program)
        except ValueError as error:
            print(error)
    """
    assert in_a_process(source) == "the cause\n"
