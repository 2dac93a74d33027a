"""Counts past 2**31 elements overflow an int, which is what MPI takes. It needs 6 GiB of memory."""

import pytest

from support.ranks import run_ranks

PROGRAM = """
    import torch
    import hpcdl.torch as hvd

    COUNT = 2**31 + 6
    MARKS = torch.tensor([0, 2**30 + 2, 2**30 + 3, 2**31 - 1, 2**31, COUNT - 1])
    STEPS = torch.arange(1, 7, dtype=torch.int8)

    def fill(tensor):
        tensor.fill_(RANK + 1)[MARKS] += STEPS * (RANK + 1)
        return tensor

    def check(tensor, value):
        assert tensor.shape == (COUNT,)
        tensor[MARKS] -= STEPS * value
        assert tensor.min() == tensor.max() == value

    init()
    tensor = torch.empty(COUNT, dtype=torch.int8)
    check(hvd.allreduce_(fill(tensor), op=hvd.Sum), 3)
    check(hvd.broadcast_(fill(tensor), 1), 2)
    half = hvd.reducescatter(fill(tensor), op=hvd.Sum)
    del tensor
    check(hvd.allgather(half), 3)
    report("right")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "nodes"), [("hpcdl", "aa"), ("mpich", "ab")])
def test_past_two_billion_elements(launcher, nodes):
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"}  # spares torch a million page faults
    job = run_ranks(2, PROGRAM, launcher=launcher, nodes=nodes, env=huge_pages, timeout=240)
    assert job.results == ["right"] * 2
