"""The measurement itself. How fast a recovery is, `hpcdl bench` says."""

import pytest

from hpcdl.bench.recovery import measure_recovery


@pytest.mark.slow
def test_both_jobs_lose_a_rank_and_take_another_step():
    result = measure_recovery(ranks=2, repeats=1)
    assert result["samples"] == {
        name: [result[f"{name}_seconds"]] for name in ("hpcdl", "torchrun")
    }
    assert result["ratio"] == result["torchrun_seconds"] / result["hpcdl_seconds"] > 0
