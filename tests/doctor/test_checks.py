"""Each check of one node, in this process. What needs GPUs or InfiniBand gets made-up files."""

import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from hpcdl import _core
from hpcdl.doctor import children
from hpcdl.doctor.checks import (
    frameworks,
    interfaces,
    mpi_paths,
    mpi_probe,
    mvapich,
    packages,
    resources,
    variables,
)
from hpcdl.doctor.checks.node import Node
from hpcdl.doctor.preflight import allocation
from hpcdl.doctor.preflight.slow_nodes import slow_nodes

from support import ROOT, conda_prefix

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "10.0.0.1", "ib0": "10.1.0.1"}
# MVAPICH2 cannot be installed here. This is MPICH under its name, with its rule for threads.
MVAPICH2 = r"""
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
const char* names[] = {"MV2_SUPPORT_DL", "MV2_USE_CUDA", "MV2_USE_GDRCOPY"};
int MPI_Get_library_version(char* text, int* length) {
  *length = strlen(strcpy(text, "MVAPICH2 Version      :\t2.3.7\n"));
  return 0;
}
int MPI_Init_thread(int* argc, char*** argv, int wanted, int* granted) {
  const char* binds = getenv("MV2_ENABLE_AFFINITY");
  return PMPI_Init_thread(argc, argv, binds && *binds == '0' ? wanted : 0, granted);
}
"""


@pytest.fixture
def check(tmp_path):
    """Runs an area's checks with only these variables, and returns its findings by id."""

    def run(area, accelerator="cpu", nodes=1, **given):
        base = {"PATH": str(tmp_path / "empty"), "HOME": str(tmp_path), "UCX_TLS": "self,sm"}
        environment = base | {name: str(value) for name, value in given.items()}
        with mock.patch.dict(os.environ, environment, clear=True):
            node = Node(accelerator, nodes, probe_seconds=120, root=tmp_path)
            found = list(getattr(area, "check", area)(node))
        assert all(finding.evidence and finding.fix for finding in found)
        return {finding.id: Told(finding) for finding in found}

    return run


class Told:
    def __init__(self, finding):
        self.severity = finding.severity.value
        self.text = "\n".join([finding.title, *finding.evidence, finding.fix])

    def __contains__(self, words):
        return str(words) in self.text

    def __repr__(self):
        return self.text


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def path_of(*mpis):
    return ":".join(str(conda_prefix(name) / "bin") for name in mpis)


@pytest.fixture(scope="module")
def gdr(tmp_path_factory):
    home = tmp_path_factory.mktemp("apps") / "mvapich2-gdr" / "2.3.7"
    (home / "lib64").mkdir(parents=True)
    mpich = conda_prefix("mpich")
    link = [f"-Wl,-rpath,{mpich}/lib", mpich / "lib/libmpi.so", "-o", home / "lib64/libmpi.so"]
    source = write(home / "mpi.c", MVAPICH2)
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{mpich}/include", source, *link], check=True)
    return home


@pytest.mark.parametrize("mpi", ["mvapich", "mpich", "openmpi"])
def test_one_real_mpi_draws_no_finding(check, mpi):
    given = {"PATH": path_of(mpi, mpi), "LD_LIBRARY_PATH": conda_prefix(mpi) / "lib"}
    assert check(mpi_paths, **given) == {}
    assert check(mpi_probe, PATH=path_of(mpi), OMPI_MCA_pml="ob1", OMPI_MCA_btl="self") == {}


def test_several_mpis_are_each_named_with_where_they_come_from(check):
    library_path = conda_prefix("openmpi") / "lib"
    found = check(mpi_paths, PATH=path_of("mpich", "mvapich"), LD_LIBRARY_PATH=library_path)
    assert list(found) == ["several-mpis"]
    for words in ("3 MPIs", "(MVAPICH 4.1)", f"{library_path} is on LD_LIBRARY_PATH"):
        assert words in found["several-mpis"]


@pytest.mark.parametrize(("launcher", "library"), [("openmpi", "mpich"), ("mvapich", "openmpi")])
def test_a_launcher_and_a_library_from_different_mpis(check, launcher, library):
    found = check(mpi_paths, PATH=path_of(launcher), HPCDL_MPI_HOME=conda_prefix(library))
    told = found["mpi-launcher-mismatch"]
    assert told.severity == "error"
    assert f"{conda_prefix(launcher)}/bin/mpiexec" in told
    assert f"{conda_prefix(library)}/lib/libmpi" in told


def test_wrappers_that_still_name_the_rpms_prefix(check, tmp_path):
    real, home, packaged = conda_prefix("mvapich"), tmp_path / "unpacked", "/opt/mvapich2/gdr/gnu8"
    script = (real / "bin/mpicc").read_text().replace(str(real), packaged)
    write(home / "bin/mpicc", script).chmod(0o755)
    (home / "lib").symlink_to(real / "lib")
    found = check(mpi_paths, PATH=home / "bin")
    assert f"replace {packaged} with {home}." in found["mpicc-stale-prefix"]


def test_a_preload_that_is_missing(check, gdr):
    wrong, right = gdr / "lib/libmpi.so", gdr / "lib64/libmpi.so"
    assert f"Preload {right} instead" in check(mpi_paths, LD_PRELOAD=wrong)["preload-missing"]
    assert "libabsent.so" in check(mpi_paths, LD_PRELOAD="libabsent.so")["preload-missing"]
    assert check(mpi_paths, LD_PRELOAD=f"{right} libc.so.6:") == {}


def test_an_unloadable_mpi_gives_the_cause_and_a_remedy(check, tmp_path):
    library = write(tmp_path / "lib/libmpi.so", "MPICH Version" * 99)
    told = check(mpi_probe, HPCDL_MPI_LIBRARY=library)["mpi-unloadable"]
    assert (told.severity, "invalid ELF header" in told, "module" in told) == ("error", True, True)
    assert "not a directory" in check(mpi_probe, HPCDL_MPI_HOME="/absent")["mpi-unloadable"]


def test_no_mpi_matters_only_between_nodes(check):
    assert check(mpi_probe) == {}
    assert "Gloo" in check(mpi_probe, nodes=2)["mpi-missing"]


def test_the_thread_level_is_what_the_mpi_grants(check, gdr):
    told = check(mpi_probe, HPCDL_MPI_HOME=gdr)["mpi-thread-level"]
    assert "MPI_THREAD_SINGLE" in told
    assert "MV2_ENABLE_AFFINITY=0" in told
    assert check(mpi_probe, HPCDL_MPI_HOME=gdr, MV2_ENABLE_AFFINITY=0) == {}


def test_an_mpi_that_is_not_gpu_aware_is_an_error_only_if_it_must_be(check):
    given = {"accelerator": "cuda", "HPCDL_MPI_HOME": conda_prefix("mpich")}
    told = check(mpi_probe, **given)["mpi-not-gpu-aware"]
    assert (told.severity, "does not report cuda support" in told) == ("note", True)
    assert check(mpi_probe, **given, HPCDL_GPU_ROUTE="mpi")["mpi-not-gpu-aware"].severity == "error"


def test_what_mvapich2_gdr_needs(check, gdr, tmp_path):
    def found(**changes):
        given = {"HPCDL_MPI_HOME": gdr, "MV2_USE_CUDA": 1, "MV2_INTER_ALLGATHER_TUNING": 3}
        given |= {"LD_PRELOAD": gdr / "lib64/libmpi.so", **changes}
        return check(mvapich, "cuda", **{n: v for n, v in given.items() if v is not None})

    assert found() == found(LD_PRELOAD=None, MV2_SUPPORT_DL=1) == found(MV2_SUPPORT_DL=0) == {}
    assert list(found(MV2_SUPPORT_DL=1)) == ["mvapich-dl-and-preload"]
    assert list(found(LD_PRELOAD=None)) == ["mvapich-no-dl-support"]
    assert "MV2_USE_CUDA=1" in found(MV2_USE_CUDA=None)["mvapich-gpu-switch"]
    hint = found(MV2_INTER_ALLGATHER_TUNING=None)["mvapich-allgather-memory"]
    assert "MV2_INTER_ALLGATHER_TUNING=3" in hint
    older = shutil.copytree(gdr, tmp_path / "mvapich2-gdr/2.3.6")
    assert found(HPCDL_MPI_HOME=older, MV2_INTER_ALLGATHER_TUNING=None) == {}

    gdrcopy = write(tmp_path / "gdrcopy/lib64/libgdrapi.so")
    assert list(found(MV2_USE_GDRCOPY=1)) == ["gdrcopy-missing"]
    assert found(MV2_USE_GDRCOPY=1, LD_LIBRARY_PATH=gdrcopy.parent) == {}
    assert found(MV2_GPUDIRECT_GDRCOPY_LIB=gdrcopy) == {}
    mistyped = found(MV2_GPUDIRECT_GDRCOPY_LIB=tmp_path / "gdrcopy/lib/libgdrapi.so")
    assert f"={gdrcopy}" in mistyped["gdrcopy-missing"]


def test_variables_that_this_mvapich_ignores(check, gdr):
    def unread(home, name):
        return check(variables, HPCDL_MPI_HOME=home, **{name: 1}).get("variable-unread")

    version_4 = conda_prefix("mvapich")
    assert "MVP_ENABLE_GPU" in unread(version_4, "MV2_USE_CUDA")
    assert "start with MVP_" in unread(version_4, "MV2_SUPPORT_DL")
    assert "Did you mean MVP_ENABLE_GPU?" in unread(version_4, "MVP_ENABLE_GPUS")
    assert "Did you mean MV2_USE_CUDA?" in unread(gdr, "MV2_USE_CUDAA")
    assert "Use MV2_USE_CUDA." in unread(gdr, "MVP_USE_CUDA")
    assert "MPICH" in unread(conda_prefix("mpich"), "MV2_USE_CUDA")
    assert not any(unread(gdr, name) for name in ("MV2_USE_CUDA", "MV2_PATH", "MV2_NODE_ID"))
    advice = "\n".join(variables._knowledge().mvapich4.values()).splitlines()
    offered = [re.search(r"Use (MVP_\w+)", line) for line in advice]
    assert not any(unread(version_4, name[1]) for name in offered if name)


@pytest.mark.parametrize(
    ("setting", "severity", "words"),
    [
        ("NCCL_TIMEOUT=1800", "warning", "timeout= to init_process_group"),
        ("TORCH_NCCL_TIMEOUT=9", "warning", "PyTorch does not read it"),
        ("NCCL_DEBUG_LEVEL=INFO", "warning", "mean NCCL_DEBUG?"),
        ("NCCL_SOCKET_IFNAMES=ib0", "warning", "mean NCCL_SOCKET_IFNAME?"),
        ("NCCL_HEARTBEAT_TIMEOUT_SEC=9", "warning", "mean TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC?"),
        ("NCCL_IB_GDR_LEVEL=2", "warning", "NCCL_NET_GDR_LEVEL"),
        ("NCCL_IB_TIMEOUT=600", "warning", "an exponent"),
        ("NCCL_DEBUG=1", "warning", "INFO"),
        ("NCCL_BLOCKING_WAIT=1", "note", "TORCH_NCCL_BLOCKING_WAIT"),
        ("NCCL_OF_OUR_OWN=1", "note", "plug-in"),
        ("NCCL_PSKEY=hunter2", "note", "NCCL_PSKEY=..."),
        ("GLOO_SOCKET_IFNAM=lo", "warning", "mean GLOO_SOCKET_IFNAME?"),
        ("HPCDL_TRANSPORTS=shm", "warning", "mean HPCDL_TRANSPORT?"),
        ("HPCDL_TRANSPORT=ib", "error", "takes: auto"),
        ("HOROVOD_TIMELIN=t", "warning", "mean HOROVOD_TIMELINE?"),
        ("HOROVOD_CYCLE_TIME=5", "note", "there is no cycle"),
    ],
)
def test_variables_that_do_not_do_what_was_meant(check, setting, severity, words):
    [told] = check(variables, **dict([setting.split("=")])).values()
    assert told.severity == severity
    assert words in told


def test_real_variables_draw_no_finding(check):
    profiles = "".join(path.read_text() for path in (ROOT / "hpcdl/cluster/sites").glob("*.toml"))
    names = "NCCL_IB_DISABLE NCCL_MNNVL_ENABLE NCCL_HOME NCCL_VERSION NCCL_OFI_PROTOCOL HPCDL_SITE"
    names += " TORCH_NCCL_BLOCKING_WAIT HOROVOD_GPU_OPERATIONS HOROVOD_CACHE_CAPACITY"
    given = dict.fromkeys([*names.split(), *re.findall(r"\bNCCL_\w+", profiles)], 1)
    assert check(variables, **given, NCCL_DEBUG="INFO", NCCL_IB_TIMEOUT=22) == {}


def test_nccls_files_are_read_and_its_library_has_the_last_word(check, tmp_path):
    write(tmp_path / ".nccl.conf", "# ours\r\nNCCL_DEBUGS=1\r\n")
    assert "NCCL_DEBUGS=1, in " in check(variables)["variable-unread"]
    write(tmp_path / "lib/librccl.so.1", "\0NCCL_DEBUGS\0")
    assert check(variables, LD_LIBRARY_PATH=tmp_path / "lib") == {}


@pytest.mark.slow
def test_the_lists_agree_with_nccl_and_torch():
    knowledge = variables._knowledge()
    library = (conda_prefix("cuda") / "lib/libnccl.so.2").read_bytes()
    real = {name.decode() for name in re.findall(rb"NCCL_\w+(?=\0)", library)}
    listed = {f"NCCL_{name}" for name in knowledge.families["NCCL_"].names.split()}
    assert listed - real == {"NCCL_PSK"}  # only in a build with OpenSSL
    assert not real & set(knowledge.mistaken)
    [header] = Path(sys.prefix).glob("lib/*/*/torch/include/*/*/*/c10d/ProcessGroupNCCL.hpp")
    in_torch = set(re.findall(r'"((?:TORCH_)?NCCL_\w+)"', header.read_text()))
    listed = {f"TORCH_NCCL_{name}" for name in knowledge.families["TORCH_NCCL_"].names.split()}
    assert set(knowledge.renamed) <= in_torch <= listed | set(knowledge.renamed)


@pytest.mark.parametrize(
    ("setting", "finding"),
    [
        ("NCCL_SOCKET_IFNAME=ib,eth", None),
        ("NCCL_SOCKET_IFNAME=^lo,docker", None),
        ("NCCL_SOCKET_IFNAME==ib0", None),
        ("NCCL_SOCKET_IFNAME==ib", "interface-missing"),
        ("NCCL_SOCKET_IFNAME=eth0", "interface-missing"),
        ("NCCL_SOCKET_IFNAME=^lo", "interface-local-only"),
        ("GLOO_SOCKET_IFNAME=ens5,ib0", None),
        ("GLOO_SOCKET_IFNAME=ib", "interface-missing"),
        ("GLOO_SOCKET_IFNAME=lo", "interface-local-only"),
        ("OMPI_MCA_btl_tcp_if_include=10.0.0.0/8", None),
        ("UCX_NET_DEVICES=mlx5_0:1,ens5", None),
        ("UCX_NET_DEVICES=mlx5_1:1", "interface-missing"),
        ("NCCL_IB_HCA=mlx5", None),
        ("NCCL_IB_HCA==mlx5_0:2", "interface-missing"),
        ("MV2_IBA_HCA=mlx5_0:mlx5_1", "interface-missing"),
        ("NCCL_IB_DISABLE=1", "nccl-ib-disabled"),
    ],
)
def test_interfaces_that_variables_name(check, tmp_path, setting, finding):
    write(tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n")
    write(tmp_path / "sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n")
    given = dict([("GLOO_SOCKET_IFNAME", "ib0"), setting.split("=", 1)])
    with mock.patch.object(interfaces, "any_addresses", lambda: INTERFACES):
        found = check(interfaces, nodes=2, **given)
    assert list(found) == ([finding] if finding else [])
    if finding and "IFNAME" in setting:
        assert "choose among: ens5, ib0." in found[finding]


def test_a_login_node_may_lack_the_compute_nodes_interface(check, tmp_path):
    write(tmp_path / "bin/sbatch").chmod(0o755)
    told = check(interfaces, NCCL_SOCKET_IFNAME="hsn", PATH=tmp_path / "bin")["interface-missing"]
    assert (told.severity, "lo (127.0.0.1)" in told) == ("note", True)


@pytest.fixture
def gpu_software(check, tmp_path, monkeypatch):
    def run(own, torch, accelerator="cuda", **given):
        vendor, _, version = own.partition(" ")
        monkeypatch.setattr(_core, "GPU", vendor)
        monkeypatch.setattr(_core, "GPU_VERSION", version)
        write(tmp_path / "site/torch/__init__.py", "raise SystemExit('imported')")
        write(tmp_path / "site/torch/version.py", f"__version__ = '2.4.0'\n{torch}")
        write(tmp_path / "dev/nvidia0")
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        with mock.patch.object(sys, "path", [str(tmp_path / "site")]):
            return check(frameworks, accelerator, **given)

    return run


def test_framework_build_and_driver_must_agree(gpu_software, tmp_path):
    cuda, rocm = "cuda: str = '12.4'\nhip = None", "cuda = None\nhip = '6.2.41133-dd7f'"
    assert gpu_software("cuda 12.0", cuda) == gpu_software("", cuda, "cpu") == {}
    assert gpu_software("rocm 6.0", rocm, "cpu") == {}
    for own, torch in [("cuda 12.0", rocm), ("rocm 5.7", rocm)]:
        told = gpu_software(own, torch, "cpu")["gpu-build-mismatch"]
        assert (told.severity, "torch 2.4.0 is built for ROCm 6.2" in told) == ("error", True)
    assert gpu_software("cuda 11.8", cuda)["gpu-build-mismatch"].severity == "note"
    assert list(gpu_software("", cuda)) == ["hpcdl-not-for-gpus"]
    assert list(gpu_software("cuda 12.0", "cuda = None")) == ["framework-not-for-gpus"]
    damaged = gpu_software("cuda 12.0", "cuda = '12")["framework-not-for-gpus"]
    assert "torch of unknown version" in damaged
    twice = {"ROCR_VISIBLE_DEVICES": 3, "HIP_VISIBLE_DEVICES": 3}
    assert list(gpu_software("rocm 6.0", rocm, "rocm", **twice)) == [
        "no-gpu",
        "gpus-filtered-twice",
    ]
    driver = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01  Wed Oct 27 2021"
    write(tmp_path / "proc/driver/nvidia/version", driver)
    assert "needs driver 525" in gpu_software("cuda 12.0", cuda)["cuda-driver-too-old"]


def test_user_site_packages_and_another_horovod(check, tmp_path, monkeypatch):
    assert check(packages) == {}
    write(tmp_path / "numpy-1.0.dist-info/METADATA", "Name: numpy\nVersion: 1.0\n")
    write(tmp_path / "horovod/__init__.py")
    write(tmp_path / "horovod/torch/__init__.py")
    monkeypatch.setattr("site.USER_SITE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "horovod", raising=False)
    found = check(packages)
    assert found["user-site-packages"].severity == "warning"
    assert "numpy 1.0 hides " in found["user-site-packages"]
    assert "horovod.torch has not been built" in found["other-horovod"]


def test_limits_count_only_where_they_hurt(check, tmp_path, monkeypatch):
    limits = {resource.RLIMIT_MEMLOCK: 65536, resource.RLIMIT_NOFILE: 1024}
    none = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda which: (limits.get(which, none), none))
    assert list(check(resources)) == ["shm-small"]
    (tmp_path / "dev/shm").mkdir(parents=True)
    assert check(resources) == {}
    assert "ulimit -s 8192" in check(resources, "cuda")["limit-stack"]
    assert list(check(resources, OMP_NUM_THREADS=9999)) == ["threads-exceed-cpus"]
    write(tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n")
    assert "ulimit -l is 64" in check(resources)["limit-locked-memory"]
    limits |= {resource.RLIMIT_CPU: 900, resource.RLIMIT_AS: 1 << 35, resource.RLIMIT_NPROC: 300}
    inherited = {"limit-cpu-time", "limit-address-space", "limit-processes"}
    assert inherited < set(check(resources, "cuda"))


def test_a_cpu_mask_that_is_smaller_than_requested(check):
    cpus = len(os.sched_getaffinity(0))
    assert check(lambda _: allocation.own_cpu_mask(), SLURM_CPUS_PER_TASK=cpus) == {}
    found = check(lambda _: allocation.own_cpu_mask(), SLURM_CPUS_PER_TASK=cpus + 1)
    assert f"only {cpus} of the {cpus + 1} CPUs" in found["cpu-mask-small"]


@pytest.mark.parametrize(
    ("changes", "slow"),
    [
        ({}, []),
        ({1: {"cpu": 0.55, "share": 0.5, "link": 0.4}}, []),
        ({1: {"cpu": 0.3}}, ["b"]),
        ({3: {"gpu": 0.6}}, ["d"]),
        ({0: {"share": 0.1}}, ["a"]),
        ({3: {"link": 0.1}, 0: {"link": 0.1}}, ["a"]),
        ({1: {"link": 0.1}}, []),
    ],
)
def test_which_node_counts_as_slow(changes, slow):
    usual = {"cpu": 1, "gpu": 1, "share": 1, "link": 1}
    ranks = [{"host": host, **usual, **changes.get(place, {})} for place, host in enumerate("abcd")]
    assert [finding.hosts[0] for finding in slow_nodes(ranks)] == slow


def test_a_child_that_hangs_is_ended_with_its_descendants(tmp_path):
    outcome = children.run(["sh", "-c", "sleep 300 & echo $!; wait"], os.environ, 1)
    assert (outcome.status, outcome.ending) == (None, "did not finish within 1 s")
    status = Path(f"/proc/{outcome.lines[0]}/status")
    assert not status.exists() or not re.search(r"State:\sS", status.read_text())
