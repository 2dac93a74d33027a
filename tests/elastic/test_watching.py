"""Stalls and the timeline in a job that recovers from losses."""

import json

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


def test_a_stall_ends_the_job_and_is_not_retried(jobs):
    (program := jobs.folder / "stall.py").write_text(STALL)
    output = jobs.run("-np 2 --min-np 1", program, status=1, HPCDL_STALL_SHUTDOWN_SECONDS="4")
    assert output.count("attempt") == 2 and output.count("The job ends now") == 1, output
    assert "did not call it (slow)" in output and "line 9, in train" in output
    assert "giving up on the job: an operation has stalled" in output


def test_a_new_rank_0_writes_another_timeline(jobs):
    jobs.run("-np 3 --min-np 2", "counting.py", "lose", 0, HPCDL_TIMELINE="t.json")
    first, second = (json.loads((jobs.folder / n).read_text()) for n in ("t.json", "t.2.json"))
    assert [len(events[0]["args"]["hosts"]) for events in (first, second)] == [3, 2]
    assert {event["name"] for event in second if event["ph"] == "X"} == {"0", "1"}
