"""`hpcdl submit --elastic`: its script, and a real cluster that loses nodes."""

import json
import re

import pytest

from support.slurm import ON_RANK, SLURM_LAB, on_lab

TRAIN = ("python", ON_RANK / "elastic_train.py")


def test_the_driver_gets_its_sizes_in_ranks(dry_run):
    job = dry_run("-N4", "--gpus-per-node=2", "-c3", "--elastic", "--min-nodes=3")
    assert {"--no-kill", "--ntasks-per-node=1", "--cpus-per-task=6"} <= set(job.directives)
    assert "hpcdl run -np 8 --min-np 6 --slots-per-host 2 " in job.launch
    assert "elastic down to 3 nodes" in job.messages and "MPI" not in job.messages
    assert "exit-code" not in job.wrapper and "CHECKPOINT" not in job.script


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--min-nodes=2", "--min-nodes needs --elastic"),
        ("--elastic --min-nodes=3", "--min-nodes 3 is more than -N 2"),
        ("--elastic --launcher=srun", "does not go with --launcher"),
        ("--elastic --mpi-home=/usr", "does not go with --mpi-home"),
        ("--elastic --sbatch=--ntasks=3", "needs equal nodes"),
        ("--elastic --sbatch=--no-kill=off", "--elastic sets it"),
    ],
)
def test_refusals(dry_run, options, words):
    assert words in dry_run("-N2", *options.split(), refused=True).messages


def submit(shell, *options):
    options = ("--elastic", "--parsable", "-o", "log", *options)
    return shell.submit(*options, *TRAIN, HPCDL_HEARTBEAT_TIMEOUT_SECONDS=8).stdout.strip()


def wait_for(shell, words):
    log = shell.directory / "log"
    shell.wait_until(lambda: log.exists() and re.search(f"{words}|Error", log.read_text()))


def worlds(shell, job):
    """Each (restart, size) in which the job trained, if it used each sample once."""
    log = shell.hpcdl("logs", "-f", job).stdout
    result = json.loads((shell.directory / "result").read_text())
    assert result["uses"] == [1] * 60, log
    assert not list(shell.directory.glob(".hpcdl/jobs/*/state"))
    return list(dict.fromkeys(map(tuple, result["steps"])))


@on_lab(nodes=3)
def test_a_node_dies_under_several_jobs(cluster):
    """All at once, since Slurm takes long to notice."""
    on_disk = ("--requeue", "--env=HPCDL_ELASTIC_CHECKPOINT_SECONDS=0")
    options = {
        "shrinking": ("-N2", "--sbatch=--exclude=node3", "--ntasks-per-node=2"),
        "too_small": ("-N2", "--sbatch=--exclude=node3", "--min-nodes=2", *on_disk),
        "driverless": ("-N2", "--sbatch=--exclude=node1", *on_disk),
        "warned": ("-N1", "--sbatch=--nodelist=node3", "--requeue"),
    }
    shells = {name: cluster.inside(name) for name in options}
    hold = shells["shrinking"].directory / "hold"
    hold.touch()  # until Slurm too has noticed the loss
    jobs = {name: submit(shells[name], *options[name]) for name in options}
    for shell in shells.values():
        wait_for(shell, "dawdling")
    cluster.run("scancel", "--batch", "--signal=USR1", jobs["warned"])
    cluster.run(SLURM_LAB, "kill-node", "node2")

    bug = ("-N1", "--sbatch=--nodelist=node3", "--elastic", "--requeue", "--wait")
    assert "requeueing" not in cluster.submit(*bug, "bash", "-c", "exit 3", status=3).stdout
    assert worlds(shells["warned"], jobs["warned"]) == [(0, 1), (1, 1)]
    for name, words in {"too_small": "requeueing", "driverless": "has lost node2"}.items():
        wait_for(shells[name], words)
        update = ("scontrol", "update", f"JobId={jobs[name]}", "ExcNodeList=node2")
        cluster.wait_until(lambda update=update: cluster.run(*update, status=None).returncode == 0)
    hold.unlink()
    assert worlds(shells["shrinking"], jobs["shrinking"]) == [(0, 4), (0, 2)]
    for name in ("too_small", "driverless"):
        assert worlds(shells[name], jobs[name]) == [(0, 2), (1, 2)]
