"""However users start their ranks on the test cluster, they form one world or are refused."""

import re
import shlex
import sys
from pathlib import Path

from support import conda_prefix, framework_variables
from support.slurm import SLURM_LAB, on_lab

PLACE = """
import os, sys, hpcdl
if sys.argv[1:] == ["used-heap"]:
    blocks = [os.urandom(600 + number % 900) for number in range(10_000)]
    del blocks[::2]
hpcdl.init()
count = hpcdl.allreduce(1, op=hpcdl.Sum)
if sys.argv[1:] == ["as-slurm-says"]:
    assert (os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"]) == (f"{hpcdl.rank()}", "2")
os.write(1, f"={os.uname().nodename} {hpcdl.rank()}/{count}=\\n".encode())
"""
BOTH_NODES = "node1 0/2, node2 1/2"
ALONE = "node1 0/1"


def check_all(cluster, cases):
    """Each case is a shell command, and what its ranks print. None stands for a refusal."""
    cluster.variables.update(
        framework_variables("torch"),
        PATH=f"{Path(sys.executable).parent}:{cluster.variables['PATH']}",
        HPCDL_MPI_HOME=str(conda_prefix("mpich")),
        SLURM_MPI_TYPE="pmi2",
        OMP_NUM_THREADS="1",
    )

    def check(shell, _, case):
        command, expected = case
        (shell.directory / "place.py").write_text(PLACE)
        result = shell.run(
            SLURM_LAB, "run", "bash", "-c", command, status=None if not expected else 0
        )
        output = result.stdout + result.stderr
        assert ", ".join(sorted(re.findall(r"=(\w+ \d/\d)=", output))) == (expected or ""), output
        assert expected or (result.returncode and "HPCDL_SEPARATE_WORLDS=1" in output), output

    cluster.for_each(cases, check)


def on_terminal(command):
    spawn = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    return shlex.join(["python", "-c", spawn, "sh", "-c", command]) + " </dev/null"


def typed(command, start="srun -N2 --pty"):
    """Into the interactive shell that `start` gives."""
    line = f"((SLURM_PROCID == 0)) || exit 0; {command}; exit"  # the other shells read nothing
    return on_terminal(f"{start} bash --norc -ic {shlex.quote(line)}")


@on_lab()
def test_only_an_interactive_shell_is_no_task(cluster):
    step = "salloc -N2 srun --interactive --preserve-env --pty"  # as use_interactive_step runs it
    batch = "sbatch -N2 -W -o log --wrap 'hpcdl run --launcher=srun python place.py'; cat log"
    cases = {
        "alone": (typed("python place.py"), ALONE),
        "nested": (typed("srun --overlap python place.py"), BOTH_NODES),
        "interactive-step": (typed("srun python place.py", step), BOTH_NODES),
        "run": (typed("hpcdl run python place.py", step), BOTH_NODES),
        "batch-from-a-shell": (typed(batch), BOTH_NODES),
        "tasks": (
            on_terminal("srun -N2 --pty sh -c 'python place.py >>log'") + "; cat log",
            BOTH_NODES,
        ),
    }
    check_all(cluster, cases)


@on_lab()
def test_launchers_within_launchers(cluster):
    mpiexec = f"{conda_prefix('mpich')}/bin/mpiexec"
    mpirun = f"{conda_prefix('openmpi')}/bin/mpirun --allow-run-as-root"
    spawn = "for i in 0 2; do RANK=$((SLURM_PROCID + i)) WORLD_SIZE=4 python place.py & done; wait"
    torchrun = "python -m torch.distributed.run --standalone"
    cases = {
        "srun-within": ("hpcdl run srun -N2 python place.py", BOTH_NODES),
        "stale-rank": ("RANK=5 WORLD_SIZE=8 srun -N2 python place.py", BOTH_NODES),
        "spawned": (
            f"srun -n2 -N1 -wnode1 sh -c {shlex.quote(spawn)}",
            "node1 0/4, node1 1/4, node1 2/4, node1 3/4",
        ),
        "mpiexec-within": (f"hpcdl run {mpiexec} -n 2 python place.py", "login 0/2, login 1/2"),
        "run": ("srun -n2 hpcdl run -np 2 python place.py", None),
        "horovodrun": (f"{mpiexec} -n 2 horovodrun -np 2 python place.py", None),
        "mpiexec": (f"srun -n2 {mpiexec} -launcher fork -n 2 python place.py", None),
        # On one node: a busy Slurm would take two. Each mpirun then waits for ever, before any rank
        # runs, for a step on the other node, whose CPU the outer step holds.
        "mpirun": (f"srun -N1 -n2 {mpirun} --oversubscribe -n 2 python place.py", None),
        "from-rank-0": (
            "srun -N2 bash -c '((SLURM_PROCID)) || "
            "hpcdl run -np 2 python place.py as-slurm-says; exit'",
            "node1 0/2, node1 1/2",
        ),
        "torchrun": (f"srun -N2 {torchrun} place.py", None),
        "sweep": (
            "HPCDL_SEPARATE_WORLDS=1 srun -N2 hpcdl run python place.py",
            "node1 0/1, node2 0/1",
        ),
    }
    check_all(cluster, cases)


@on_lab()
def test_steps_of_any_shape_and_programs_with_a_used_heap(cluster):
    arbitrary = "echo node2,node1 >hosts; SLURM_HOSTFILE=hosts srun -m arbitrary -n2"
    used_heap = "srun -N2 --ntasks-per-node=2 python place.py used-heap"
    four_ranks = "node1 0/4, node1 1/4, node2 2/4, node2 3/4"
    cases = {
        "arbitrary": (
            f"{arbitrary} env HPCDL_TRANSPORT=gloo python place.py",
            "node1 1/2, node2 0/2",
        ),
        "heterogeneous": ("srun -n1 python place.py : -n1 python place.py", BOTH_NODES),
        "mpich": (used_heap, four_ranks),
        "mvapich": (
            f"HPCDL_MPI_HOME={conda_prefix('mvapich')} srun -N2 python place.py used-heap",
            BOTH_NODES,
        ),
    }
    check_all(cluster, cases)


@on_lab()
def test_horovodrun_with_mpi_in_an_allocation(cluster):
    cases = {}
    for mpi in ("mpich", "openmpi"):
        start = f"env HPCDL_MPI_HOME={conda_prefix(mpi)} horovodrun --mpi"
        cases[f"{mpi}-here"] = f"salloc -N2 {start} -np 2 python place.py", "login 0/2, login 1/2"
        cases[f"{mpi}-nodes"] = (
            typed(f"{start} -H localhost:1,node2:2 python place.py"),
            "node1 0/3, node2 1/3, node2 2/3",
        )
    beyond = "salloc -N1 horovodrun -H login:1,node2:1 python place.py as-slurm-says"  # by ssh
    cases["other-hosts"] = beyond, "login 0/2, node2 1/2"
    check_all(cluster, cases)
