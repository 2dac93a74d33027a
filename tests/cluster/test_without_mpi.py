"""Gloo between the nodes of the test cluster: through ssh, srun and torchrun, and with faults."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import HPCDL, ROOT, framework_variables
from support.training import IMPATIENT, Training, is_running

pytestmark = pytest.mark.slow

SLURM_LAB = str(ROOT / "tests" / "slurm-lab")
SUMMING = """
import os, socket, numpy, hpcdl
for _ in range(2):
    hpcdl.init()
    total = hpcdl.allreduce(numpy.full(1 << 20, hpcdl.rank() + 1.0), op=hpcdl.Sum)
    line = f"={hpcdl.rank()} {socket.gethostname()} {total.mean():g} {hpcdl.mpi_enabled()}"
    hpcdl.shutdown()
print(line, os.environ["WORD"], "SSH_CONNECTION" in os.environ, end="=\\n")
"""
WORD = "it's $(a) word"


@pytest.fixture
def login(cluster, lab):
    """Has no MPI."""
    cluster.variables.update(framework_variables("torch"), SLURM_LAB_DIR=str(lab), WORD=WORD)
    (cluster.directory / "sum.py").write_text(SUMMING)
    return cluster


def check_sums(result, hosts, by_ssh=False):
    total = sum(range(len(hosts) + 1))
    expected = [f"{rank} {host} {total} False {WORD} {by_ssh}" for rank, host in enumerate(hosts)]
    assert sorted(re.findall("=(.*)=", result.stdout)) == expected, result.stderr


def test_horovodrun_over_ssh(login):
    (login.directory / "hosts").write_text("node1 slots=2\nnode2-ib slots=1\n")
    horovodrun = Path(sys.executable).with_name("horovodrun")
    flags = ["--gloo", "--hostfile=hosts", "-p", "22", "--network-interface=ib9,eth0"]
    result = login.run(SLURM_LAB, "run", horovodrun, *flags, sys.executable, "sum.py")
    check_sums(result, ["node1", "node1", "node2"], by_ssh=True)
    result = login.run(SLURM_LAB, "run", *HPCDL, "run", "-H", "node1:1,node9:1", "true", status=1)
    assert "cannot start ranks on node9: ssh exited with code 255" in result.stderr


def test_an_allocation_needs_no_ssh(login):
    run = [*HPCDL, "run", "--transport=gloo", sys.executable, "sum.py"]
    check_sums(login.run("salloc", "-N2", *run), ["node1", "node2"])


def test_srun(login):
    check_sums(login.run("srun", "-N2", sys.executable, "sum.py"), ["node1", "node2"])


def test_torchrun_with_an_alias_for_its_master(login):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID"
    script = f"exec {torchrun} --master-addr=node1-ib --master-port=29517 sum.py"
    check_sums(login.run("srun", "-N2", "sh", "-c", script), ["node1", "node2"])


@pytest.fixture
def training(login, lab):
    training = Training(login.directory)
    launcher = (SLURM_LAB, "run", *HPCDL, "run")
    training.on_lab = lambda flags: training.start(
        flags, launcher=launcher, base=login.variables, **IMPATIENT
    )
    yield training
    training.close()
    for node in ("node1", "node2"):
        network(lab, node, "route flush type blackhole")
    login.run(SLURM_LAB, "up")


def network(lab, host, words):
    pid = lab / "pid" / host
    if pid.exists():
        enter = ["nsenter", "-n", "-t", pid.read_text().strip()]
        subprocess.run([*enter, "/sbin/ip", *words.split()], check=True)


def test_partitions_leave_one_group(training, lab):
    training.on_lab("-H node1:1,login:1,node2:1 --min-np 1")
    training.world(3)
    # Both still reach the driver.
    network(lab, "node2", "route add blackhole 10.77.0.1")
    network(lab, "node1", "route add blackhole 10.77.0.2")
    assert training.world(2) == [0, 1]
    assert "has no address that all other hosts reach" in training.log
    network(lab, "node1", "route add blackhole 10.77.0.254")
    assert training.world(1) == [1]
    cut_off = training.published()[0]
    training.wait_until(lambda: not is_running(cut_off["pid"]))
    assert training.published()[0]["members"] == [0, 1]
    training.finish(1)


def test_a_dead_node_a_frozen_one_and_a_killed_launcher(training, login):
    training.offer("node1:1 node2:1 login:1")
    training.on_lab("--host-discovery-script discover")
    training.world(3)
    login.run(SLURM_LAB, "kill-node", "node2")
    assert training.world(2) == [0, 2]
    assert "worker 1 on node2 was lost with node2 (it sent no heartbeat for 2 s)" in training.log

    frozen = [training.published()[0][name] for name in ("pid", "agent")]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    assert training.world(1) == [2]
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    training.wait_until(lambda: not any(map(is_running, frozen)))

    training.offer("login:1 node1-ib:1")
    assert training.world(2) == [2, 3]
    training.launcher.kill()
    training.leaves_nothing()
