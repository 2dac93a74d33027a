"""Which of a log's many errors comes first."""

import re
import subprocess
import sys

import pytest

from hpcdl.doctor.findings import Severity, as_text, exit_code

from support import HPCDL
from support.logs import TIME_LIMIT, diagnose, interleaved, shipped_rules, steps, traceback

SHUT_DOWN = "horovod.common.exceptions.HorovodInternalError: Horovod has been shut down."
STOPPED = "hpcdl.common.errors.StoppedError: allreduce 'g' failed because rank 2 on n2 "
DIED = STOPPED + "died (it crashed, was killed, or lost its link)"
RAISED = "rank 2 raised ValueError: empty batch (at train.py:31)"
SLOW = """\
hpcdl: rank 0 has waited 60 s for allreduce 'g': rank 2 on n2 did not call it (slow). The job ends after 1800 s; HPCDL_STALL_SHUTDOWN_SECONDS changes that (0 for never).
hpcdl:   rank 2 on n2 is here (asleep), most recent call last:
hpcdl:     File "train.py", line 40, in <module>
hpcdl:     File "train.py", line 12, in load
hpcdl:     File "/usr/lib/python3.11/socket.py", line 706, in readinto
"""  # noqa: E501
SEGFAULT_IN_NCCL = """\
+ export NCCL_TIMEOUT=3600
n1:811:811 [0] NCCL INFO NCCL_IB_DISABLE set by environment to 1.
NCCL version 2.21.5+cuda12.4
n1:812:903 [1] NCCL INFO Using network Socket
n1:812:903 [1] NCCL INFO MNNVL busId 0x2a000 fabric UUID 0.0 cliqueId 0x0 state 3 healthMask 0x0
W0302 04:00:11 api.py:897] Sending process 811 closing signal SIGTERM
E0302 04:00:11 api.py:869] failed (exitcode: -11) local_rank: 1 (pid: 812) of binary: python
Traceback (most recent call last):
  File "/env/bin/torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
Root Cause (first observed failure):
[0]:
  time      : 2026-03-02_04:00:11
  host      : n1
  rank      : 1 (local_rank: 1)
  exitcode  : -11 (pid: 812)
"""


def exited(task, how="Exited with exit code 1"):
    return f"srun: error: n2: task {task}: {how}\n"


@pytest.mark.parametrize(
    "label",
    [
        "[{}] ",
        "[{}]<stderr>:",
        "Mon Mar  2 04:00:11 2026[{}]<stderr>:",
        "[1,{}]<stderr>:",
        "[1,{}]<stderr>: ",
        " {}: ",
        "[rank{}]: ",
        "0: [rank{}]: ",
        "[default0]:[rank{}]: ",
        "[n1:0]:[rank{}]: ",
        "n1: [rank{}]: ",
        "2026-03-02T04:00:11.123Z [{}] ",
    ],
)
def test_one_rank_s_exception_leads_and_the_generic_errors_are_folded(label):
    others = [traceback(SHUT_DOWN, label.format(rank), line=40) for rank in (0, 1, 3)]
    [finding] = diagnose(
        interleaved(*others, traceback("ValueError: empty batch", label.format(2)))
    )
    assert (finding.title, finding.ranks) == (RAISED, [2])
    [effect] = finding.after_effects
    assert "Horovod has been shut down" in effect and effect.endswith("(and 2 like it)")


def test_mixed_tracebacks_without_labels_give_no_wrong_line():
    mixed = interleaved(
        traceback("ValueError: empty batch"),
        traceback(STOPPED + "raised ValueError: empty batch", line=40),
    )
    assert diagnose(mixed)[0].title == "rank 2 on n2 raised ValueError: empty batch"
    own_word = "hpcdl: rank 2 on n2 raised ValueError: empty batch (at train.py:31)\n"
    assert diagnose(mixed + own_word)[0].title == RAISED.replace("rank 2", "rank 2 on n2")


def test_an_error_that_other_ranks_quote_is_not_theirs():
    error = "OutOfMemoryError: CUDA out of memory."
    log = traceback(f"{STOPPED}raised {error}", "[0] ", line=40) + traceback(
        f"torch.{error}", "[2] "
    )
    [finding] = diagnose(log)
    assert finding.title == "a GPU ran out of memory (rank 2 on n2, at train.py:31)"


@pytest.mark.parametrize("module", ["runtime", "common"])
def test_errors_are_known_wherever_a_release_defines_them(module):
    stopped = (STOPPED + "raised ValueError: empty batch").replace("common", module)
    log = traceback(stopped, "[0] ", line=40) + traceback("ValueError: empty batch", "[2] ")
    log = log.replace("/env/lib/python3.11/site-packages/torch/nn/", f"/src/hpcdl/{module}/")
    assert diagnose(log)[0].title == RAISED.replace("rank 2", "rank 2 on n2")
    for name in ("mismatch", "drift", "no-mpi"):
        example = shipped_rules()[name].rule.example.replace("hpcdl.common", f"hpcdl.{module}")
        assert diagnose(example)[0].id == name


def test_files_of_single_ranks_in_any_order():
    logs = {
        "rank.0/stderr": traceback(SHUT_DOWN),
        "rank.2/stderr": traceback("ValueError: empty batch"),
    }
    for names in (list(logs), list(logs)[::-1]):
        assert diagnose(*map(logs.get, names), names=names)[0].title == RAISED


HANDLED = traceback("OSError: retrying", line=7)
FIRST_LINES = {
    "handled before the real one": (
        HANDLED + steps(10) + traceback("KeyError: 'x'") + exited(2),
        "rank 2 on n2 raised KeyError: 'x' (at train.py:31)",
    ),
    "handled before the time limit": (
        HANDLED + steps(10) + TIME_LIMIT,
        "the job reached its time limit",
    ),
    "handled before a crash": (
        HANDLED + steps(10) + exited(2, "Segmentation fault (core dumped)"),
        "rank 2 on n2 crashed with SIGSEGV",
    ),
    "raised, and the rest hung until the time limit": (
        traceback("ValueError: empty batch", "2: ") + exited(2) + TIME_LIMIT,
        RAISED.replace("rank 2", "rank 2 on n2"),
    ),
    "raised long before the launcher said so": (
        traceback("ValueError: empty batch", "2: ") + steps(900, "0: ") + exited(2),
        RAISED.replace("rank 2", "rank 2 on n2"),
    ),
    "the time limit is in the first file": (
        (TIME_LIMIT, traceback("ValueError: empty batch", "2: ")),
        RAISED,
    ),
    "secondary failures come before the time limit's line": (
        traceback(DIED) + exited(0) + TIME_LIMIT + exited(2, "Killed"),
        "the job reached its time limit",
    ),
    "another rank exits before the crash is reported": (
        traceback(DIED) + exited(0) + exited(2, "Exited with exit code 139"),
        "rank 2 on n2 crashed with SIGSEGV",
    ),
    "a crash is reported again, and another rank's frames follow the shell's word": (
        "hpcdl: rank 2 on n2 crashed with SIGSEGV. Python stack, most recent call last:\n"
        'hpcdl: rank 2:   File "ops.py", line 5, in fused\n'
        "rank.sh: line 37: 21014 Segmentation fault      run_rank\n"
        + traceback(DIED)
        + steps(20)
        + exited(2, "Exited with exit code 139"),
        "rank 2 on n2 crashed with SIGSEGV (at ops.py:5)",
    ),
    "the launcher kills the rest": (
        exited(2, "Exited with exit code 3") + exited(0, "Killed"),
        "rank 2 on n2 exited with code 3, and the log does not say why",
    ),
    "Slurm explains a kill afterwards": (
        exited(2, "Killed") + "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0.\n",
        "rank 2 on n2 was killed because the job ran out of main memory",
    ),
    "mpirun_rsh": (
        "[n2:mpispawn_1][readline] Unexpected End-Of-File. MPI process died?\n"
        "[n2:mpispawn_1][child_handler] MPI process (rank: 5, pid: 9) terminated with signal 11\n",
        "rank 5 on n2 crashed with SIGSEGV",
    ),
    "faulthandler": (
        "[3] Fatal Python error: Segmentation fault\n[3] \n"
        '[3] Thread 0x7f (most recent call first):\n[3]   File "log.py", line 2 in flush\n[3] \n'
        '[3] Current thread 0x7e (most recent call first):\n[0] step 9\n[3]   File "ops.py", '
        'line 5 in fused\n[3]   File "train.py", line 9 in <module>\n',
        "rank 3 crashed with SIGSEGV (at ops.py:5)",
    ),
    "the watchdog after another rank's error": (
        traceback("ValueError: empty batch", "[rank2]: ")
        + steps(20)
        + "[rank0]:[E] [Rank 0] Watchdog caught collective operation timeout: "
        "WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=600000)\n" + exited(0, "Aborted (core dumped)"),
        RAISED,
    ),
    "a stall until the time limit": (
        SLOW + TIME_LIMIT,
        "rank 2 on n2 was slow: busy elsewhere while allreduce 'g' waited 60 s for it "
        "(at train.py:12)",
    ),
    "a stall that passed": (
        SLOW + "hpcdl: rank 0 goes on: allreduce 'g' has finished after 75 s.\n" + TIME_LIMIT,
        "the job reached its time limit",
    ),
    "a chain": (
        traceback("KeyError: 3", "[2] ", line=5)
        + "[2] \n[2] During handling of the above exception, another exception occurred:\n[2] \n"
        + traceback("ValueError: empty batch", "[2] "),
        RAISED,
    ),
    "an exception of the user's own": (
        traceback("Boom: 7"),
        "a process raised Boom: 7 (at train.py:31)",
    ),
    "a source line that quotes a message": (
        traceback("KeyError: 3", source='if "CUDA out of memory" in errors[3]:'),
        "a process raised KeyError: 3 (at train.py:31)",
    ),
    "unknown": (
        "ERROR: no metrics\n"
        + steps(300)
        + "reader: fatal: shard 7 is short\nERROR: gave up\n"
        + exited(2),
        "no rule knows this failure; its first error is: reader: fatal: shard 7 is short",
    ),
    "a loader's worker": (
        traceback("ValueError: Caught ValueError in DataLoader worker", "[2] ", line=40)
        + traceback("ValueError: empty batch", "[2] ").replace("Traceback", "Original Traceback")
        + "[2] hpcdl: rank 2 on n2 raised ValueError: Caught ValueError in DataLoader worker "
        "(at train.py:40)\n",
        RAISED.replace("rank 2", "rank 2 on n2"),
    ),
    "an exception group": (
        "  + Exception Group Traceback (most recent call last):\n"
        "  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)\n"
        + traceback("KeyError: 3", "    | ")
        + exited(2),
        "no rule knows this failure; its first error is: KeyError: 3",
    ),
    "Horovod's stall, with a time stamp on its first line only": (
        "[2026-03-02 04:00:11.310691: W stall_inspector.cc:107] One or more tensors were submitted "
        "to be reduced, gathered or broadcasted by subset of ranks and are waiting. \n"
        "Missing ranks:\n3: [allreduce.loss]\n" + TIME_LIMIT,
        "rank 3 did not call a collective that the other ranks wait for",
    ),
    "Open MPI's mpirun with MPICH's library": (
        "MPIR_pmi_init(167): Runtime environment uses unsupported PMI version PMIx.\n",
        "the launcher does not suit this MPI library: srun had the wrong --mpi=, or mpirun is "
        "another MPI's",
    ),
    "only after-effects": (
        traceback(SHUT_DOWN, "[0] "),
        "another rank failed or finished first, and the log does not show which "
        "(rank 0, at train.py:31)",
    ),
}


@pytest.mark.parametrize("case", FIRST_LINES)
def test_the_first_line(case):
    logs, title = FIRST_LINES[case]
    found = diagnose(*([logs] if isinstance(logs, str) else logs))
    assert as_text(found).splitlines()[0] == f"error: {title}"


def test_a_healthy_log_yields_no_finding():
    log = f"""\
Lmod is automatically replacing "intel/19" with "gcc/12".
E0302 04:00:11 cuda_fft.cc:477] Unable to register cuFFT factory
n1:811:811 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file
n1:811:811 [0] NCCL INFO NCCL_IB_DISABLE set by environment to 1.
n1:812:903 [1] NCCL INFO MNNVL busId 0x2a000 fabric UUID 0.0 cliqueId 0x0 state 3
{steps(30)}sample: Killed by a Segmentation fault, he raised his hand
Exception ignored in: <function _Loader.__del__ at 0x7f>
{traceback("AssertionError: can only test a child process")}Test Error: 0.031, top-5 error: 1e-3
Test Error:
 Accuracy: 96.9%, errors: 0
"""
    assert diagnose(log) == []


def test_the_noise_of_a_shell_s_start_and_of_cleaning_up_on_nfs_is_no_finding():
    busy = traceback("OSError: [Errno 16] Device or resource busy: '.nfs0123'")
    busy = busy.replace("in <module>", "in _run_finalizers")
    start = "/home/me/.bashrc: line 12: /opt/env.sh: No such file or directory\n"
    assert diagnose(start + steps(2) + interleaved(busy, busy)) == []


def test_a_known_error_that_is_only_quoted_and_survived_is_a_warning():
    assert exit_code(diagnose("512 is too many: CUDA out of memory.\n" + steps(40))) == 3


def test_an_error_after_which_the_job_goes_on_is_a_warning():
    [finding] = found = diagnose(HANDLED + steps(100))
    assert finding.title.endswith("retrying (at train.py:7); the log goes on for 100 lines")
    assert exit_code(found) == 3


def test_different_errors_of_two_ranks_are_both_shown():
    log = traceback("ValueError: empty batch", "[2] ") + traceback("KeyError: 'y'", "[0] ")
    assert [finding.ranks for finding in diagnose(log)] == [[2], [0]]


def test_only_the_last_run_of_a_requeued_job_counts():
    preempted = TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION") + exited(2, "Terminated")
    requeued = "hpcdl: requeueing, restart 1 of at most 20\n"
    requeued += TIME_LIMIT.replace("TIME LIMIT", "JOB REQUEUE")
    assert exit_code(diagnose(steps(50) + preempted)) == 1
    for first_run in (preempted, requeued):
        log = steps(50) + first_run + steps(50)
        assert exit_code(diagnose(log)) == 0
        assert diagnose(log + traceback("ValueError: empty batch", "[2] "))[0].title == RAISED
        assert diagnose(log + preempted)[0].title == "the job was preempted"


def test_a_segfault_in_nccl_s_set_up_is_a_crash_with_guesses_kept_apart():
    crash, *notes = diagnose(SEGFAULT_IN_NCCL)
    assert crash.title == "rank 1 on n1 crashed with SIGSEGV"
    for guess in ("newer NCCL", "ulimit -s 8192", "NCCL_MNNVL_ENABLE=0"):
        assert guess in " ".join(crash.worth_trying) and guess not in crash.fix
    assert "NCCL 2.21.5" in " ".join(crash.evidence)
    assert [note.title.split()[0] for note in notes] == ["NCCL_TIMEOUT", "NCCL_IB_DISABLE=1"]
    assert {note.severity for note in notes} == {Severity.NOTE}

    later = SEGFAULT_IN_NCCL.replace("W0302", "n1:812:903 [1] NCCL INFO Init COMPLETE\nW0302")
    assert "MNNVL" not in as_text(diagnose(later))


@pytest.mark.parametrize(("version", "hinted"), [("2.3.7", True), ("2.3.6", False)])
def test_the_allgather_hint_is_for_one_version(version, hinted):
    log = f"2) mvapich2-gdr/{version}\n{steps(500)}[n1:mpi_rank_1] cudaMalloc: out of memory\n"
    [finding] = diagnose(log)
    assert finding.title == "a GPU ran out of memory (rank 1)"
    assert ("MV2_INTER_ALLGATHER_TUNING=3" in " ".join(finding.worth_trying)) == hinted


def test_gpu_binding_is_explained_and_not_the_generic_error_after_it():
    log = "n1:811:902 [0] p2p.cc:275 NCCL WARN Cuda failure 101 'invalid device ordinal'\n"
    log += traceback(
        "DistBackendError: NCCL error in: x.hpp:275, unhandled cuda error", "[rank1]: "
    )
    [finding] = diagnose(log)
    assert finding.id == "invalid-device-ordinal" and "--gpus-per-node" in finding.fix


def test_a_failed_restore_of_horovod_s_optimizer_is_an_after_effect_of_adasum():
    log = traceback("HorovodInternalError: the first backward pass failed", "[0]<stderr>:")
    log += "[0]<stderr>:During handling of the above exception, another exception occurred:\n"
    error = "ValueError: loaded state dict contains a parameter group that doesn't match the size"
    [finding] = diagnose(log + traceback(error, "[0]<stderr>:"))
    assert finding.title.startswith("Adasum was used without MPI")
    assert finding.evidence[0].endswith("the first backward pass failed")
    assert diagnose(traceback(error))[0].id == "parameter-groups-differ"


def test_a_key_error_in_horovod_s_state_broadcast_gets_its_hint():
    frame = '/horovod/torch/functions.py", line 131, in broadcast_optimizer_state'
    log = traceback("KeyError: 7").replace('/torch/nn/module.py", line 1750, in _call', frame)
    assert "frozen parameters" in as_text(diagnose(log))


def test_of_two_sides_that_wait_for_each_other_the_smaller_is_named():
    report = "hpcdl: rank {} has waited 60 s for {}: {} on n1 did not call it, but {} (diverged). "
    report += "The job ends after 1800 s.\n"
    log = report.format(1, "barrier", "rank 0", "join") + report.format(
        0, "join", "ranks 1-7", "barrier"
    )
    assert diagnose(log)[0].ranks == diagnose(log + TIME_LIMIT)[0].ranks == [0]


ELASTIC = """
import os, sys, time, numpy, hpcdl, hpcdl.elastic

@hpcdl.elastic.run
def train(state):
    while state.step < 4:
        if state.step == 2 and hpcdl.rank() == 2:
            raise ValueError("empty batch")
        if state.step == 3 and hpcdl.rank() == 1:
            # The launcher learns of the recovery later than the ranks do.
            while "going on" not in open(sys.argv[1]).read():
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
        hpcdl.allreduce(numpy.ones(1))
        state.step += 1
        state.commit()

hpcdl.init()
train(hpcdl.elastic.ObjectState(step=0))
"""


@pytest.mark.parametrize(
    ("fewest", "first_line"),
    [
        (1, "note: the job recovered and went on with 1 rank; before that, rank 2 .* ValueError"),
        (2, "error: rank 1 on .* was killed by SIGKILL"),
    ],
)
def test_a_real_elastic_job_has_failed_only_if_it_gave_up(fewest, first_line, tmp_path):
    command = [*HPCDL, "run", "-np", "3", "--min-np", str(fewest), sys.executable, "-c", ELASTIC]
    log = tmp_path / "job.log"
    with log.open("w") as output:
        job = subprocess.run([*command, log], stdout=output, stderr=output, timeout=120)
    found = diagnose(log.read_text())
    assert re.match(first_line, as_text(found)), log.read_text()
    assert bool(exit_code(found)) == bool(job.returncode) == (fewest == 2)
