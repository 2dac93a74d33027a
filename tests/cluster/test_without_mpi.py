"""Gloo between the nodes of the test cluster: through ssh, srun and torchrun, and with faults."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import HPCDL, framework_variables
from support.slurm import SLURM_LAB, on_lab
from support.training import IMPATIENT, Training, is_running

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


def run_sums(cluster, *command):
    """The cluster's shell has no MPI."""
    (cluster.directory / "sum.py").write_text(SUMMING)
    return cluster.run(*command, **framework_variables("torch"), WORD=WORD)


def check_sums(result, hosts, by_ssh=False):
    total = sum(range(len(hosts) + 1))
    expected = [f"{rank} {host} {total} False {WORD} {by_ssh}" for rank, host in enumerate(hosts)]
    assert sorted(re.findall("=(.*)=", result.stdout)) == expected, result.stderr


@on_lab()
def test_horovodrun_over_ssh(cluster):
    (cluster.directory / "hosts").write_text("node1 slots=2\nnode2-ib slots=1\n")
    horovodrun = Path(sys.executable).with_name("horovodrun")
    flags = ["--gloo", "--hostfile=hosts", "-p", "22", "--network-interface=ib9,eth0"]
    result = run_sums(cluster, SLURM_LAB, "run", horovodrun, *flags, sys.executable, "sum.py")
    check_sums(result, ["node1", "node1", "node2"], by_ssh=True)
    result = cluster.run(SLURM_LAB, "run", *HPCDL, "run", "-H", "node1:1,node9:1", "true", status=1)
    assert "cannot start ranks on node9: ssh exited with code 255" in result.stderr


@on_lab()
def test_an_allocation_needs_no_ssh(cluster):
    run = [*HPCDL, "run", "--transport=gloo", sys.executable, "sum.py"]
    check_sums(run_sums(cluster, "salloc", "-N2", *run), ["node1", "node2"])


@on_lab()
def test_srun(cluster):
    check_sums(run_sums(cluster, "srun", "-N2", sys.executable, "sum.py"), ["node1", "node2"])


@on_lab()
def test_torchrun_with_an_alias_for_its_master(cluster):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID"
    script = f"exec {torchrun} --master-addr=node1-ib --master-port=29517 sum.py"
    check_sums(run_sums(cluster, "srun", "-N2", "sh", "-c", script), ["node1", "node2"])


@contextlib.contextmanager
def running(cluster, flags, hosts=""):
    """Yields a Training, and afterwards mends the lab for the next test."""
    training = Training(cluster.directory)
    training.offer(hosts)
    launcher = (SLURM_LAB, "run", *HPCDL, "run")
    variables = cluster.variables | framework_variables("torch")
    try:
        training.start(flags, launcher=launcher, base=variables, **IMPATIENT)
        yield training
    finally:
        training.close()
        for node in ("node1", "node2"):
            network(cluster.lab, node, "route flush type blackhole")
        cluster.run(SLURM_LAB, "up")


def network(lab, host, words):
    pid = lab / "pid" / host
    if pid.exists():
        enter = ["nsenter", "-n", "-t", pid.read_text().strip()]
        subprocess.run([*enter, "/sbin/ip", *words.split()], check=True)


@on_lab()
def test_partitions_leave_one_group(cluster):
    with running(cluster, "-H node1:1,login:1,node2:1 --min-np 1") as training:
        training.world(3)
        # Both still reach the driver.
        network(cluster.lab, "node2", "route add blackhole 10.77.0.1")
        network(cluster.lab, "node1", "route add blackhole 10.77.0.2")
        assert training.world(2) == [0, 1]
        assert "has no address that all other hosts reach" in training.log
        network(cluster.lab, "node1", "route add blackhole 10.77.0.254")
        assert training.world(1) == [1]
        cut_off = training.published()[0]
        training.wait_until(lambda: not is_running(cut_off["pid"]))
        assert training.published()[0]["members"] == [0, 1]
        training.finish(1)


@on_lab()
def test_a_dead_node_a_frozen_one_and_a_killed_launcher(cluster):
    with running(
        cluster, "--host-discovery-script discover", "node1:1 node2:1 login:1"
    ) as training:
        training.world(3)
        cluster.run(SLURM_LAB, "kill-node", "node2")
        assert training.world(2) == [0, 2]
        assert (
            "worker 1 on node2 was lost with node2 (it sent no heartbeat for 2 s)" in training.log
        )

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
