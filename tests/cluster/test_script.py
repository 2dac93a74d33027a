"""What `hpcdl submit --dry-run` renders and refuses. Needs no cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdl.cluster import time_limit
from hpcdl.cluster.quoting import shell_word

from support import conda_prefix, require

AWKWARD = [
    "",
    "a b",
    "it's",
    '"$HOME"',
    "`id`",
    "~/x",
    "a\\",
    "\u2018é\u2019",
    "x\r\nEND_OF_WRAPPER\n",
]


def render(shell, *options, command=("true",), **variables):
    return shell.submit("--dry-run", *options, "--", *command, **variables).stdout


def directives(script):
    return [
        line.removeprefix("#SBATCH ") for line in script.split("\n") if line.startswith("#SBATCH")
    ]


def launch_line(script):
    return next(line for line in script.splitlines() if line.endswith("|| status=$?"))


def test_each_flag_becomes_its_directive(shell):
    flags = "-N 3 --gpus-per-node a100:4 -c 6 --mem 8G -t 1-12 -p gpu -A lab --qos high -C a&b"
    script = render(shell, *flags.split(), "-J", "a #b", "-o", "%x.log", "--sbatch=--exclusive")
    assert directives(script) == [
        '--job-name="a #b"',
        "--nodes=3",
        "--ntasks-per-node=4",
        "--gpus-per-node=a100:4",
        "--cpus-per-task=6",
        "--mem=8G",
        "--time=1-12",
        "--partition=gpu",
        "--account=lab",
        "--qos=high",
        '--constraint="a&b"',
        "--output=%x.log",
        "--exclusive",
    ]
    assert "--cpus-per-task=6" in launch_line(script)
    assert not list(shell.directory.iterdir())


def test_dry_run_imports_nothing_heavy(shell):
    imports = shell.submit("--dry-run", "true", PYTHONPROFILEIMPORTTIME=1).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "jinja2" in modules
    assert not modules & {"numpy", "torch", "rich"}


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_scripts_pass_shellcheck(login_shell, fake_mpi, launcher):
    require(shutil.which("shellcheck"), "needs shellcheck")
    (login_shell.directory / "empty.lua").touch()
    options = ["--launcher", launcher, "--mpi-home", fake_mpi("MVAPICH2 Version", name="it's $x")]
    options += [f"--env=V{index}={value}" for index, value in enumerate(AWKWARD)]
    script = login_shell.with_lmod(
        'module use "$PWD"; "$@"',
        *(sys.executable, "-m", "hpcdl", "submit", "--dry-run", "--module=empty", *options),
        *("--", "true", *AWKWARD),
    ).stdout
    wrapper = script.split("<<'END_OF_WRAPPER'\n")[1].split("\nEND_OF_WRAPPER\n")[0]
    assert wrapper.endswith('exit "$status"')
    for text in (script, wrapper):
        login_shell.run(shutil.which("shellcheck"), "-", stdin=text)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.binary() | st.text().map(str.encode), min_size=1))
def test_bash_reads_back_every_quoted_word(words):
    words = [word.replace(b"\0", b"") for word in words]
    line = "printf '%s\\0' " + " ".join(shell_word(os.fsdecode(word)) for word in words)
    assert "\n" not in line and "\r" not in line
    output = subprocess.run(["bash"], input=os.fsencode(line), capture_output=True, timeout=30)
    assert output.stdout.split(b"\0")[:-1] == words


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("2:00", "2 minutes"),
        ("90", "1 hour 30 minutes"),
        ("0:01", "1 minute"),
        ("2:00:00", "2 hours"),
        ("1-12", "1 day 12 hours"),
        ("2-0:30", "2 days 30 minutes"),
        ("0", "unlimited"),
        ("UNLIMITED", "unlimited"),
    ],
)
def test_time_limit_in_words(limit, words):
    assert time_limit.in_words(limit) == words


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-J", "a\n#SBATCH --exclusive", "true"], "line break"),
        (["--sbatch=--comment=a\nid", "true"], "line break"),
        (["--sbatch=--exclusive --requeue", "true"], "not one long sbatch option"),
        (["--sbatch=--wrap=id", "true"], "cannot pass --wrap"),
        (["--sbatch=--out=x", "true"], "use hpcdl submit --output"),
        (["--env", "A;id=1", "true"], "not NAME=VALUE"),
        (["-t", "2h", "true"], "not a time limit"),
        (["--mem", "1.5G", "true"], "whole number"),
        (["--gpus-per-node", "four", "true"], "[TYPE:]COUNT"),
        (["-p", "", "true"], "--partition is empty"),
        (["--wait", "true"], "only one of"),
        (["--mpi-home", ".", "true"], "no libmpi"),
        (["--launcher", "mpiexec", "true"], "needs an MPI"),
        (["--module", "gcc", "true"], "needs Lmod"),
        (["python", "-u", "absent.py"], "cannot find the script 'absent.py'"),
        (["python train.py"], "separate words"),
        (["A=1", "true"], "--env NAME=VALUE"),
        (["srun", "true"], "starts the ranks itself"),
    ],
)
def test_refusals_name_the_cause(shell, arguments, cause):
    result = shell.submit("--dry-run", *arguments, status=None)
    assert result.returncode != 0 and not result.stdout
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_a_machine_without_slurm_is_told_so(shell):
    assert "sbatch is not on the PATH" in shell.submit("true", status=1).stderr


def test_several_nodes_without_mpi_draw_a_warning(shell):
    assert "no MPI was found" in shell.submit("--dry-run", "-N2", "true").stderr
    assert "warning" not in shell.submit("--dry-run", "-N1", "true").stderr


@pytest.mark.parametrize(
    ("name", "title", "plugin"),
    [("mvapich", "MVAPICH", "pmi2"), ("mpich", "MPICH", "pmi2"), ("openmpi", "Open MPI", "pmix")],
)
def test_the_mpi_on_the_path_is_recognised(shell, name, title, plugin):
    home = conda_prefix(name)
    result = shell.submit("--dry-run", "true", PATH=f"{home}/bin:{shell.variables['PATH']}")
    assert f", {title} in {home}" in result.stderr
    assert f"--mpi={plugin} " in launch_line(result.stdout)
    assert f"export HPCDL_MPI_HOME={home}\n" in result.stdout
    assert "MV2_" not in result.stdout


def test_mvapich2_leaves_binding_alone_unless_told(shell, fake_mpi):
    home = fake_mpi("MVAPICH2 Version")
    script = render(shell, MV2_PATH=home)
    assert "export MV2_ENABLE_AFFINITY=0\n" in script
    assert launch_line(script).startswith(f"{home}/bin/mpiexec ")
    script = render(shell, "--env", "MV2_ENABLE_AFFINITY=1", MV2_PATH=home)
    assert "MV2_ENABLE_AFFINITY=1" in script and "MV2_ENABLE_AFFINITY=0" not in script


def test_mvapich2_built_for_slurm_gets_srun(shell, fake_mpi):
    script = render(shell, "--mpi-home", fake_mpi("MVAPICH2 Version", mpiexec=False))
    assert launch_line(script).startswith("srun ")


def test_the_flag_beats_an_mpi_named_in_the_shell(shell, fake_mpi):
    other = fake_mpi("ompi_mpi_comm_world", name="other")
    library = other / "lib64" / "libmpi.so"
    assert f"HPCDL_MPI_HOME={other}\n" in render(shell, HPCDL_MPI_LIBRARY=library)
    script = render(shell, "--mpi-home", fake_mpi("MPICH Version"), HPCDL_MPI_LIBRARY=library)
    assert str(other) not in script and "export HPCDL_MPI_LIBRARY=" in script


def test_a_site_can_change_and_add_stacks(shell, fake_mpi, tmp_path):
    stacks = shell.variables["HPCDL_MPI_STACKS"] = tmp_path / "stacks.toml"
    stacks.write_text(
        '[mpich]\nsrun_mpi = "pmix"\n[ours]\nmarker = "Our MPI"\nvariables = {FAST = "1"}\n'
    )
    assert "--mpi=pmix" in render(shell, "--mpi-home", fake_mpi("MPICH Version"))
    ours = fake_mpi("Our MPI, after MPICH Version 4", name="ours")
    assert "export FAST=1" in render(shell, "--mpi-home", ours)
    stacks.write_text('[mpich]\nsrun = "pmix"\n')
    refusal = shell.submit("--dry-run", "--mpi-home", ours, "true", status=1).stderr
    assert "unknown key srun" in refusal


def test_python_is_the_active_one_or_else_hpcdls_own(shell, make_venv):
    other = make_venv("other")
    path = f"{other}:{shell.variables['PATH']}"
    assert f"PATH={other}:" in render(shell, PATH=path, VIRTUAL_ENV=other.parent)
    assert f"PATH={shell_word(Path(sys.executable).parent)}:" in render(shell, PATH=path)
