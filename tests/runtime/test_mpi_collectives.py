"""The MPI's own collectives. tests/collectives checks their results."""

import json
import subprocess

import pytest

from support import conda_prefix
from support.ranks import MPIS, run_ranks

ALWAYS = {"HPCDL_MPI_COLLECTIVES": "always"}
FUNCTIONS = ["Allreduce", "Bcast", "Reduce_scatter_block", "Reduce_scatter"]
FUNCTIONS += ["Allgather", "Allgatherv", "Alltoall", "Alltoallv"]
SPY = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
char called[999];
#define SPY(name) \\
  int PMPI_##name(); \\
  int MPI_##name(long a, long b, long c, long d, long e, long f, long g, long h, long i) { \\
    strcat(called, #name " "); \\
    while (getenv("HANG")) sleep(1); \\
    return PMPI_##name(a, b, c, d, e, f, g, h, i); \\
  }
""" + " ".join(f"SPY({name})" for name in FUNCTIONS)


@pytest.fixture(scope="module")
def spied_mpich(tmp_path_factory):
    """Notes each collective in `called`, and never returns from one while HANG is set."""
    folder, library = conda_prefix("mpich") / "lib", tmp_path_factory.mktemp("spy") / "libmpi.so"
    build = ["cc", "-std=gnu17", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-x", "none"]
    link = [f"-Wl,-rpath,{folder}", folder / "libmpi.so"]
    subprocess.run([*build, *link], input=SPY, text=True, check=True, timeout=60)
    return {"HPCDL_MPI_LIBRARY": str(library)}


def test_each_call_becomes_its_own_collective_and_the_timeline_says_so(spied_mpich, tmp_path):
    source = """
        import ctypes
        if RANK == 1:
            os.environ["HPCDL_MPI_COLLECTIVES"] = "never"  # rank 0's applies
        init()
        rows = 1 << 15
        hpcdl.allreduce(np.ones(rows, "float16"))
        hpcdl.allreduce(np.ones(rows), op=hpcdl.Max)
        hpcdl.allreduce(np.ones(1 << 17))  # the first size past its range
        hpcdl.broadcast(np.ones(rows), 1)
        hpcdl.broadcast(np.ones(1), 1)  # travels with the check
        for extra in (0, 1):
            hpcdl.reducescatter(np.ones(rows + extra))
        for extra in (0, RANK):
            hpcdl.allgather(np.ones(rows + extra))
        hpcdl.alltoall(np.ones(rows))
        hpcdl.alltoall(np.ones(rows), [1, rows - 1])
        spy = ctypes.CDLL(os.environ["HPCDL_MPI_LIBRARY"])
        report((ctypes.c_char * 999).in_dll(spy, "called").value.decode().split())
    """
    table = "Allreduce: 1KiB - 1MiB, broadcast:0-,allgather,alltoall,reducescatter:0-"
    timeline = tmp_path / "timeline.json"
    env = {**spied_mpich, "HPCDL_MPI_COLLECTIVES": table, "HPCDL_TIMELINE": str(timeline)}
    assert run_ranks(2, source, launcher="mpich", nodes="ab", env=env).results == [FUNCTIONS] * 2
    ends = [each["args"] for each in json.loads(timeline.read_text()) if "args" in each]
    in_mpi = sorted((end["batch"], "mpi_collective" in end) for end in ends if "batch" in end)
    assert [each for _, each in in_mpi] == [True, False, False, True, False, *[True] * 6]


@pytest.mark.parametrize(
    ("trouble", "error", "phrase"),
    [
        ("threading.Timer(0.5, hpcdl.abort, ['enough']).start()", "StoppedError", "enough"),
        ("pass", "StalledError", "allreduce 'stuck'"),
    ],
)
def test_ranks_leave_a_collective_that_never_returns(spied_mpich, trouble, error, phrase):
    source = f"""
        init()
        hpcdl.allreduce(np.ones(3))
        if RANK == 1:
            os.environ["HANG"] = "1"
            {trouble}
        with raises(hpcdl.{error}, {phrase!r}):
            hpcdl.allreduce(np.ones(3), name="stuck")
        report("left")
        announce(RANK)
        wait_for(0, 1)
    """
    env = {**spied_mpich, **ALWAYS, "HPCDL_STALL_SHUTDOWN_SECONDS": "2"}
    job = run_ranks(2, source, launcher="mpich", nodes="ab", env=env, check=False, timeout=60)
    assert job.results == ["left"] * 2, job.output


@pytest.mark.parametrize("mpi", MPIS)
def test_aborts_leave_no_rank_inside_a_collective_and_the_job_ends_in_order(mpi):
    source = """
        def reduce_for_ever():
            while True:
                hpcdl.allreduce(np.ones(1 << 18, "float16"))

        for _ in range(8):
            init()
            hpcdl.allreduce(np.ones(3))
            hpcdl.barrier()
            timer = threading.Timer(0.02, hpcdl.abort if RANK == 1 else lambda: None)
            timer.start()
            with raises(hpcdl.CollectiveError):
                reduce_for_ever()
            timer.join()
            hpcdl.shutdown()
        time.sleep(RANK)
        report("ended")
    """
    assert run_ranks(2, source, launcher=mpi, nodes="ab", env=ALWAYS).results == ["ended"] * 2


@pytest.mark.parametrize("mpi", MPIS)
def test_equal_bits_and_overlapping_sets(mpi):
    source = """
        import glob
        sets = [hpcdl.ProcessSet([rank, (rank + 1) % SIZE]) for rank in range(SIZE)]
        init(process_sets=sets)
        for count in (5, 3000, 300_000):
            terms = np.random.default_rng(RANK).normal(size=count).astype("float32")
            terms.view("uint32")[:2] = 0x7FC00001 + RANK, 0xFFC00000 >> (RANK > 0) | 0x7FC00000
            bits = hpcdl.allgather(hpcdl.allreduce(terms).view("uint32")[None])
            assert (bits == bits[0]).all()
        for _ in range(5):  # each rank begins with another set
            own = [sets[RANK], sets[RANK - 1]]
            handles = [hpcdl.allreduce_async(np.ones(9999), process_set=each) for each in own]
            assert all((hpcdl.synchronize(handle) == 1).all() for handle in handles)
        hpcdl.remove_process_set(sets[0])
        names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
        report(names.count("hpcdl-mpi\\n"))
    """
    assert run_ranks(3, source, launcher=mpi, nodes="abc", env=ALWAYS).results == [2, 2, 3]
