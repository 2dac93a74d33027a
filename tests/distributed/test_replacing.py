"""--backend hpcdl, and the line that says what carries a job."""

import re
import sys
import textwrap

import pytest

from support import HPCDL
from support.forked import TORCH, run_forked
from support.ranks import run_ranks
from support.shell import QUICK_START, Shell, make_venv

FORCED = {"HPCDL_BACKEND": "hpcdl"}
GLOO_SCRIPT = """
import torch
from torch.distributed import destroy_process_group, group, init_process_group
torch._disable_dynamo = lambda function: function  # its import would double the time
init_process_group("gloo")
print("carried by", group.WORLD.name())
destroy_process_group()
"""


@pytest.fixture
def shell(tmp_path):
    return Shell.at_home(tmp_path, GLOO_SOCKET_IFNAME="lo", **QUICK_START)


def start_lines(text):
    return re.findall(r"hpcdl: backend .*", text)


def test_every_way_to_name_a_backend():
    program = """
        import torch
        import torch.distributed as dist
        from torch.distributed import init_process_group, new_group
        from torch.distributed.device_mesh import init_device_mesh

        def check(group):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert (group.name(), total.item()) == ("hpcdl", dist.get_world_size(group))
            assert "hpcdl" in dist.get_backend_config(group)
            return dist.get_backend(group)

        for backend in ("gloo", "nccl", "mpi", "cpu:gloo,cuda:nccl", "cpu:hpcdl,cuda:nccl", None):
            init_process_group(backend, pg_options=object())
            report([check(dist.group.WORLD), check(new_group())])
            assert check(new_group(backend="gloo")) == "gloo"
            assert check(new_group(backend="nccl", pg_options=object())) == "nccl"
            assert (new_group([1]) == dist.GroupMember.NON_GROUP_MEMBER) == (RANK == 0)
            mesh = init_device_mesh("cpu", (2, 1), backend_override={0: "gloo"})
            check(mesh.get_group(0)), check(mesh.get_group(1))
            dist.destroy_process_group()

        init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=SIZE)
        check(dist.group.WORLD)
        assert new_group(backend="fake").name() != "hpcdl"
    """
    job = run_forked(2, program, TORCH, env={**FORCED, "HPCDL_START_LINE": "1"})
    names = "gloo nccl mpi cpu:gloo,cuda:nccl cpu:hpcdl,cuda:nccl undefined".split()  # noqa: SIM905
    assert job.reports == [[[name, name] for name in names]] * 2
    assert start_lines(job.output) == [
        "hpcdl: backend hpcdl; shared memory, no MPI; 2 ranks on 1 node"
    ]


def test_a_script_keeps_its_backend_and_rank_0_says_so(shell):
    hosts = ("-H", "localhost:1,127.0.0.1:1")
    done = shell.run(*HPCDL, "run", *hosts, sys.executable, "-c", GLOO_SCRIPT)
    assert done.stdout.count("carried by gloo") == 2
    line = "[0] hpcdl: backend gloo; torch's Gloo over TCP, no MPI; 2 ranks on 2 nodes"
    assert line in done.stderr.splitlines() and len(start_lines(done.stderr)) == 1


def test_the_summary_of_a_failure_does_not_repeat_the_line(shell):
    program = "import hpcdl; hpcdl.init(); exit(3)"
    done = shell.run(*HPCDL, "run", sys.executable, "-c", program, status=3)
    assert len(start_lines(done.stderr)) == 1


def test_a_torch_that_loads_no_plugins(shell):
    shell.variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # It must not hide the sitecustomize of the tests.
    program = GLOO_SCRIPT + "import sitecustomize; sitecustomize.FreezingLoader"
    done = shell.run(*HPCDL, "run", "-np", "2", "--backend=hpcdl", sys.executable, "-c", program)
    assert done.stdout.count("carried by hpcdl") == 2
    done = shell.run(sys.executable, "-c", program, **FORCED)
    assert done.stdout == "carried by hpcdl\n" and not start_lines(done.stderr)


def test_a_python_without_hpcdl_refuses_torch(shell):
    python = make_venv(shell.home / "other") / "python"
    (shell.directory / "torch.py").touch()
    run = (*HPCDL, "run", "--backend=hpcdl", python, "-c")
    shell.run(*run, "import json")
    assert (
        f"needs hpcdl in the ranks' Python, {python}"
        in shell.run(*run, "import torch", status=1).stderr
    )


def test_a_bad_value_is_refused_before_the_start(shell):
    done = shell.run(*HPCDL, "run", "true", HPCDL_BACKEND="hpcld", status=2)
    assert "HPCDL_BACKEND is 'hpcld', but takes: script or hpcdl" in done.stderr
    assert "did you mean hpcdl?" in shell.submit("true", HPCDL_BACKEND="hpcld", status=1).stderr


def test_ranks_without_a_group_do_not_train_alone(shell):
    program = """
        import os, torch
        step = torch.optim.SGD([torch.ones(1)], lr=1).step
        try:
            step()
        except Exception as error:
            print(error)
        os.environ["HPCDL_SEPARATE_WORLDS"] = "1"
        step()
        print(os.environ["ACCELERATE_USE_CPU"])
    """
    place = {"RANK": 1, "WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": ""}
    done = shell.run(sys.executable, "-c", textwrap.dedent(program), **FORCED, **place)
    assert done.stdout.count("would train alone") == 1 and "true" in done.stdout


@pytest.mark.parametrize(
    ("launcher", "nodes", "said", "line"),
    [
        ("hpcdl", "", "0", None),
        ("by hand", "", "", None),
        ("hpcdl", "", "", "shared memory, no MPI; 3 ranks on 1 node"),
        pytest.param(
            *("mpich", "aab", "1"),
            r"shared memory within nodes, MPICH \d[\w.]* between nodes; 3 ranks on 2 nodes",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_line_of_hpcdl_init(launcher, nodes, said, line):
    program = "init(); hpcdl.barrier(); hpcdl.shutdown(); init(); hpcdl.barrier()"
    job = run_ranks(3, program, launcher=launcher, nodes=nodes, env={"HPCDL_START_LINE": said})
    assert re.fullmatch(
        f"hpcdl: backend hpcdl; {line}" if line else "", "\n".join(start_lines(job.output))
    )
