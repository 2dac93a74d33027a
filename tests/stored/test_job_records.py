"""Job folders as release 8c99ceb wrote them, long after Slurm has forgotten their jobs.

tests/cluster/slurm/test_job_life.py queues one of their scripts.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from support import HPCDL

JOBS = Path(__file__).with_name("v1") / "jobs"


@pytest.fixture
def hpcdl(tmp_path):
    """Runs outside the project, so that only the links in the home lead to the folders."""
    project, index = tmp_path / "project", tmp_path / ".local/state/hpcdl/submitted"
    shutil.copytree(JOBS, project / ".hpcdl/jobs")
    index.mkdir(parents=True)
    for record in project.glob(".hpcdl/jobs/*/job.json"):
        record.write_text(record.read_text().replace("/home/user", str(tmp_path)))
        (index / record.parent.name).symlink_to(record.parent)
    (project / "train-1.log").write_text("loss 0.5\n")
    (project / "slurm-2_1.out").write_text("task 1\n")
    (tmp_path / "squeue").symlink_to(shutil.which("true"))  # a controller that lists no job

    def run(*arguments, status=0):
        variables = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
        result = subprocess.run(
            [*HPCDL, *arguments], cwd=tmp_path, env=variables, capture_output=True, timeout=120
        )
        assert result.returncode == status, result.stderr
        return result.stdout.decode()

    return run


def test_status_lists_each_job_with_its_name_and_ending(hpcdl):
    statuses = json.loads(hpcdl("status", "--json"))
    assert [(each["job"], each["name"], each["state"], each["exit_code"]) for each in statuses] == [
        ("1", "train", "FAILED", 7),
        ("2_0", "sweep", "COMPLETED", 0),
        ("2_1", "sweep", "FAILED", 143),
        ("2_2", "sweep", "COMPLETED", 0),
        ("5", "dropped", "CANCELLED", 1),
    ]


def test_their_logs_are_found(hpcdl):
    assert hpcdl("logs", "-f", "1", status=7) == "loss 0.5\n"
    assert hpcdl("logs", "2") == "[2_1] task 1\n"
