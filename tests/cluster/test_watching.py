"""Looking into a running job from the login node."""

import itertools
import json
import re
import sys

from support.slurm import ON_RANK, on_lab


def start(shell, backend, *options):
    command = "--", sys.executable, ON_RANK / "straggle.py", backend
    job = shell.submit("-N2", "--ntasks-per-node=2", *options, *command).stdout.split()[-1]
    shell.wait_until((shell.directory / "running").exists)
    return job


def check_top(shell, job):
    ranks = json.loads(shell.hpcdl("top", "--json", "--seconds=3", job).stdout)["ranks"]
    assert [each["host"] for each in ranks] == ["node1", "node1", "node2", "node2"]
    assert [each["straggler"] for each in ranks] == [False, True, False, False], ranks
    assert all(0 < each["collectives_per_second"] < 12 for each in ranks)
    assert all(each["memory_bytes"] > 50 << 20 for each in ranks)


@on_lab()
def test_a_job_that_keeps_gloo(cluster):
    job = start(cluster, "gloo", "--launcher=srun")
    doomed = cluster.submit(f"--dependency=afterok:{job}", "--", "true").stdout.split()[-1]
    assert "is PENDING" in cluster.hpcdl("top", doomed, status=1).stderr
    check_top(cluster, job)
    assert re.search(r"^ +1  node1 .* straggler$", cluster.hpcdl("top", job).stdout, re.MULTILINE)
    cluster.wait_until(lambda: "in load_batch" in cluster.hpcdl("stacks", job).stdout)
    told = cluster.hpcdl("doctor", "--job", job, status=3).stdout
    assert "the job waits for rank 1 on node1 (at " in told and "straggle.py:" in told
    assert "--backend hpcdl" in cluster.hpcdl("report", "--job", job, status=1).stderr
    assert (cluster.directory / ".hpcdl/jobs" / job / "watch").stat().st_mode & 0o077 == 0
    own = cluster.hpcdl("logs", "--rank=2", job).stdout
    assert sorted(own.splitlines()) == ["error of 2", "out of 2"]
    assert "no output" in cluster.hpcdl("logs", "--rank=9", job).stderr

    (cluster.directory / "stop").touch()
    log = cluster.hpcdl("logs", "-f", job, status=1).stdout
    writers = [rank for rank, _ in itertools.groupby(re.findall(r"<rank(\d)\.", log))]
    assert len(writers) == len(set(writers)) > 1, log
    assert f"hpcdl: rank {writers[0]} on node" in log and "raised ZeroDivisionError" in log
    assert "ZeroDivisionError" in cluster.hpcdl("logs", f"--rank={writers[0]}", job).stdout
    cluster.wait_until(lambda: cluster.status(doomed)[0]["reason"] == "DependencyNeverSatisfied")
    assert "will not start" in cluster.hpcdl("doctor", "--job", doomed, status=1).stdout


@on_lab()
def test_a_job_on_hpcdl_under_mpirun_rsh(cluster):
    job = start(cluster, "hpcdl", *cluster.launchers()["mpirun_rsh"])
    check_top(cluster, job)
    told = cluster.hpcdl("report", "--job", job, "--seconds=4").stdout
    [page] = cluster.directory.glob("*.report.html")
    assert "ank 1" in told and "node2" in page.read_text(), told
    assert "out of 3" in cluster.hpcdl("logs", "--rank=3", job).stdout
