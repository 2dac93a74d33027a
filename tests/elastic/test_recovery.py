"""The retry loop, the commits and the file, with real processes and no framework."""

import json

import numpy as np
import pytest

import hpcdl

from support import HPCDL

SAMPLES = 50
STALL = """
import time
import hpcdl

@hpcdl.elastic.run
def train(state):
    print("attempt", flush=True)
    if hpcdl.rank() == 1:
        time.sleep(600)
    hpcdl.barrier()

hpcdl.init()
train(hpcdl.elastic.ObjectState(step=0))
"""


def counted(jobs, processes):
    """The result that all agree on, if it has each sample once apart from padding."""
    results = jobs.results("count")
    assert len(results) == processes, jobs.output()
    uses, sizes = np.array(results[0]["uses"]), results[0]["sizes"]
    assert all(each["uses"] == uses.tolist() and each["sizes"] == sizes for each in results)
    assert uses.min() == 1 and (uses.sum(1) - SAMPLES < max(sizes)).all(), uses
    return sizes


@pytest.mark.parametrize("rank", [0, 2])
def test_committed_steps_cover_each_sample_once_and_each_world_has_a_timeline(jobs, rank):
    jobs.run("-np 3 --min-np 2", "counting.py", "lose", rank, HPCDL_TIMELINE="t.json")
    sizes = counted(jobs, 2)
    assert sizes[:3] == [3, 3, 3] and set(sizes[3:]) == {2}
    assert [each["resets"] for each in jobs.results("count")] == [[2], [2]]
    first, second = (json.loads((jobs.folder / n).read_text()) for n in ("t.json", "t.2.json"))
    assert [len(events[0]["args"]["hosts"]) for events in (first, second)] == [3, 2]
    assert {event["name"] for event in second if event["ph"] == "X"} == {"0", "1"}


def test_a_stall_ends_the_job_and_is_not_retried(jobs):
    (program := jobs.folder / "stall.py").write_text(STALL)
    output = jobs.run("-np 2 --min-np 1", program, status=1, HPCDL_STALL_SHUTDOWN_SECONDS="4")
    assert output.count("attempt") == 2 and output.count("The job ends now") == 1, output
    assert "did not call it (slow)" in output and "line 9, in train" in output
    assert "giving up on the job: an operation has stalled" in output


def test_the_newest_commit_wins_though_rank_0_lacks_it(jobs):
    jobs.run("-np 3 --min-np 2", "counting.py", "only_one_rank_has_the_newest_commit")
    assert counted(jobs, 2)[:5] == [3, 3, 3, 3, 2]


def test_the_source_is_lost_halfway_through_a_sync(jobs):
    jobs.run("-np 2 --min-np 2 --slots", "counting.py", "source_dies_in_a_sync")
    assert set(counted(jobs, 2)) == {2} and (jobs.folder / "event.lost").exists()


def test_a_newcomer_alone_does_not_start_from_scratch(jobs):
    output = jobs.run("-np 1 --min-np 1 --slots", "counting.py", "every_holder_dies", status=None)
    assert "StateLostError: every rank that held" in output and not jobs.results("count")


def test_a_newcomer_alone_resumes_from_the_file(jobs):
    file = {"HPCDL_ELASTIC_CHECKPOINT": "state", "HPCDL_ELASTIC_CHECKPOINT_SECONDS": "0"}
    jobs.run("-np 1 --min-np 1 --slots", "counting.py", "every_holder_dies", **file)
    assert counted(jobs, 1) == [1] * SAMPLES


def test_a_killed_job_resumes_at_another_size(jobs):
    file = {"HPCDL_ELASTIC_CHECKPOINT": "new/state", "HPCDL_ELASTIC_CHECKPOINT_SECONDS": "0"}
    jobs.run("-np 3", "counting.py", "killed_for_good", status=None, KILL="1", **file)
    (jobs.folder / "new" / ".state.elastic-1234.partial").write_text("half a file")
    assert "resuming from" in jobs.run("-np 2", "counting.py", "killed_for_good", **file)
    assert counted(jobs, 2)[:6] == [3, 3, 3, 3, 3, 2]
    assert jobs.results("count")[0]["resets"] == [2]
    assert [path.name for path in (jobs.folder / "new").iterdir()] == ["state"]
    assert hpcdl.load_checkpoint(jobs.folder / "new" / "state")["hpcdl_elastic_state"] == 1


def test_a_jobs_second_program_does_not_resume_from_its_first(jobs):
    source = (
        "import hpcdl, sys; hpcdl.init(); state = hpcdl.elastic.ObjectState(seed=sys.argv[1]); "
        "hpcdl.elastic.run(lambda state: state.commit())(state); print('seed', state.seed)"
    )
    twice = ("sh", "-c", 'python -c "$0" 1 && python -c "$0" 2', source)
    job = jobs.start(*HPCDL, "run", "--min-np=1", *twice, HPCDL_ELASTIC_CHECKPOINT="state")
    assert jobs.finish(job).count("seed 2") == 1, jobs.output()


def test_a_newcomer_that_calls_a_collective_too_early_is_turned_away(jobs):
    output = jobs.run("-np 1 --min-np 1 --slots", "counting.py", "broadcast_before_the_function")
    assert "worker 1 on localhost was turned away: it called a collective before" in output
    assert counted(jobs, 1) == [1] * SAMPLES


def test_slurms_warning_writes_the_file_and_ends_the_job(jobs):
    file = {"HPCDL_ELASTIC_CHECKPOINT": "state"}
    jobs.run("-np 2 --min-np 1", "counting.py", "warned", HPCDL_WARNING_FILE="warning", **file)
    assert (jobs.folder / "warning.seen").exists() and not jobs.results("count")
    jobs.run("-np 1", "counting.py", "count", **file)
    assert counted(jobs, 1)[:6] == [2] * 6


def test_a_job_that_is_not_elastic_fails_as_any_other(jobs):
    output = jobs.run("-np 3", "counting.py", "lose", 1, status=None)
    assert "SIGKILL" in output and not jobs.results("count")


def test_a_mismatch_is_not_retried(jobs):
    output = jobs.run("-np 2 --min-np 2", "counting.py", "mismatch", status=None)
    assert "MismatchError: Mismatched" in output


def test_a_failure_that_loses_nobody_is_not_retried_for_ever(jobs):
    output = jobs.run("-np 2 --min-np 2", "counting.py", "fails_every_time", status=None)
    assert output.count("attempt") == 2 * 4


def test_process_sets_come_back_and_meet_a_newcomers(jobs):
    jobs.run("-np 3 --min-np 2 --slots", "counting.py", "process_sets")
    assert counted(jobs, 4)[-1] == 4
    assert sorted(jobs.results("totals")) == [[], [], [2], [2]]


def test_a_rank_that_finishes_early_does_not_hold_up_the_others(jobs):
    jobs.run("-np 2 --min-np 1", "counting.py", "uneven")
    assert sorted(jobs.results("steps")) == [2, 4]


def test_another_rank_takes_over_rank_0s_last_lines(jobs):
    jobs.run("-np 2 --min-np 1", "counting.py", "rank_0_dies_in_its_last_lines")
    assert jobs.results("saved") == [1]
