"""A sharded optimizer through the loss of ranks. The trainer compares itself with one process."""

import signal

import pytest

from hpcdl.torch.elastic.shards import partner_of

from support import framework_variables
from support.training import IMPATIENT, SHARDED_TRAINER


def start(training, slots, **variables):
    training.offer(f"localhost:{slots}")
    variables.update(IMPATIENT, command=SHARDED_TRAINER, **framework_variables("torch"))
    training.start("--min-np 1 --host-discovery-script discover", **variables)
    return training.world(slots)


def kill_together(training, workers):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for worker in workers:
            training.signal(worker, number)


@pytest.mark.parametrize(
    ("hosts", "leaving", "partners"),
    [
        ("a", [], [None]),
        ("aaa", [], [1, 2, 0]),
        ("aabb", [], [2, 3, 0, 1]),
        ("abab", [], [1, 0, 3, 2]),
        ("aaab", [], [3, 3, 3, 0]),
        ("abcd", [1, 2], [3, 3, 3, 0]),
        ("aabb", [2, 3], [1, 0, 0, 0]),
        ("aaa", [1, 2], [None, 0, 0]),
    ],
)
def test_a_shards_copy_is_on_another_node_that_stays(hosts, leaving, partners):
    assert [partner_of(rank, hosts, leaving) for rank in range(len(hosts))] == partners


@pytest.mark.slow
def test_a_node_is_lost_and_later_all_ranks_but_one_are_dismissed(training):
    members = start(training, 5, TEST_NODE_EACH=2)
    kill_together(training, members[:2])
    training.world(3, without=members[:2])
    training.offer("localhost:1")
    training.world(1)
    training.offer("localhost:6")
    training.world(4)
    training.finish(4)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["", "state"])
def test_both_copies_of_a_shard_are_lost(training, path):
    members = start(training, 4, HPCDL_ELASTIC_CHECKPOINT=path)
    kill_together(training, members[1:3])
    if path:
        training.world(2, without=members[1:3])
        training.finish(2)
        assert "resuming from" in training.log
    else:
        training.wait_until(lambda: training.launcher.poll() is not None, while_running=False)
        assert training.launcher.returncode and "both ranks that kept a shard" in training.log
