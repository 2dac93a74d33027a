"""Which MPI is found, and that its launcher and library belong together."""

import itertools
import os
import sysconfig
from unittest import mock

import pytest

from hpcdl import _core
from hpcdl.common.errors import InitError
from hpcdl.system import ancestry, mpi

from support import conda_prefix
from support.ranks import MPIS

OPEN_MPI = "ompi_mpi_comm_world"


@pytest.fixture(autouse=True)
def shell(monkeypatch):
    """A process that has no MPI yet, and whose variables the test sets."""
    monkeypatch.setattr(mpi, "find_loaded", lambda stem: None)
    monkeypatch.setattr(ancestry, "programs", lambda: [])
    monkeypatch.setattr(_core, "SITE_MPI_HOME", "")
    with mock.patch.dict(os.environ, {"PATH": "/absent"}, clear=True):
        yield os.environ


@pytest.fixture(scope="module")
def homes():
    return {name: conda_prefix(name) for name in MPIS}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install(home, *programs):
    write(home / "lib/libmpi.so")
    for program in programs:
        write(home / "bin" / program)
    return home


@pytest.mark.parametrize(("named", "on_path"), list(itertools.permutations(MPIS, 2)))
def test_a_named_library_gets_its_own_launcher(shell, homes, tmp_path, named, on_path):
    library = mpi.in_home(homes[named]).library
    (tmp_path / "libmpi.so.12").symlink_to(library)
    shell.update(PATH=f"{homes[on_path]}/bin", HPCDL_MPI_HOME=str(homes[on_path]))
    for given in (library, tmp_path / "libmpi.so.12"):
        shell["HPCDL_MPI_LIBRARY"] = str(given)
        found = mpi.find_mpiexec(mpi.find_for_process())
        assert found == mpi.Mpiexec(homes[named] / "bin/mpiexec", named == "openmpi", given)


@pytest.mark.parametrize(("own", "other"), [("openmpi", "mpich"), ("mvapich", "openmpi")])
def test_a_library_without_a_launcher_gets_only_one_of_its_family(
    shell, homes, tmp_path, own, other
):
    # Its name says nothing, and neither does the place of a site's wrapper.
    library = tmp_path / "alone/lib/libmpi.so"
    write(library).write_bytes(mpi.in_home(homes[own]).library.read_bytes())
    wrappers = {
        name: write(tmp_path / name / "bin/mpiexec", f'#!/bin/sh\n{home}/bin/mpiexec "$@"')
        for name, home in homes.items()
    }
    shell.update(HPCDL_MPI_LIBRARY=str(library))
    shell["PATH"] = f"{homes[other]}/bin:{wrappers[other].parent}"
    assert mpi.find_mpiexec(mpi.find_for_process()) is None
    shell["PATH"] += f":{wrappers[own].parent}"
    assert mpi.find_mpiexec(mpi.find_for_process()).program == wrappers[own]


def test_debian_keeps_both_families_in_one_prefix(shell, tmp_path):
    libraries = tmp_path / "lib" / (sysconfig.get_config_var("MULTIARCH") or "None")
    open_mpi, mpich = (
        write(libraries / "libmpi.so.40", OPEN_MPI),
        write(libraries / "libmpich.so.12"),
    )
    (tmp_path / "bin/mpiexec").parent.mkdir()
    (tmp_path / "bin/mpiexec").symlink_to(write(tmp_path / "bin/mpiexec.hydra"))
    (tmp_path / "bin/mpiexec.openmpi").symlink_to(write(tmp_path / "bin/orterun"))
    shell["PATH"] = str(tmp_path / "bin")
    assert mpi.find_for_process().library == mpi.find_for_job(None, shell).library == mpich
    assert mpi.find_mpiexec(mpi.of_library(str(open_mpi))).program.name == "mpiexec.openmpi"


def test_the_order_for_a_process(shell, tmp_path, monkeypatch):
    def then(name):
        return install(tmp_path / name, "mpiexec")

    def found():
        return mpi.find_for_process().home.name

    assert mpi.find_for_process() is None
    shell["LD_LIBRARY_PATH"] = str(then("library path") / "lib")
    assert found() == "library path"
    shell["PATH"] = str(then("path") / "bin")
    assert found() == "path"
    monkeypatch.setattr(ancestry, "programs", lambda: [(2, then("launcher") / "bin/mpiexec")])
    assert found() == "launcher"
    monkeypatch.setattr(_core, "SITE_MPI_HOME", str(then("build")))
    assert found() == "build"
    shell["HPCDL_MPI_HOME"] = str(then("home"))
    assert found() == "home"
    shell["HPCDL_MPI_LIBRARY"] = str(then("library") / "lib/libmpi.so")
    assert found() == "library"
    monkeypatch.setattr(mpi, "find_loaded", lambda stem: str(then("loaded") / "lib/libmpi.so"))
    assert found() == "loaded"


def test_the_order_for_a_job(tmp_path):
    for_srun, later = (
        install(tmp_path / "for srun", "mpicc"),
        install(tmp_path / "later", "mpiexec"),
    )
    variables = {"PATH": f"{for_srun}/bin:{later}/bin"}
    assert mpi.find_for_job(None, variables).home == for_srun
    for name in ("MV2_HOME", "MV2_PATH"):
        variables[name] = str(install(tmp_path / name))
        assert mpi.find_for_job(None, variables).home.name == name
    profile = str(install(tmp_path / "profile"))
    assert mpi.find_for_job(None, variables, profile).home.name == "profile"
    for name, end in (("HPCDL_MPI_HOME", ""), ("HPCDL_MPI_LIBRARY", "lib/libmpi.so")):
        variables[name] = str(install(tmp_path / name) / end)
        assert mpi.find_for_job(None, variables, profile).home.name == name
    assert mpi.find_for_job(later, variables, profile).home == later


def test_a_wrong_prefix_is_refused_with_the_right_one(shell, tmp_path):
    shell["HPCDL_MPI_HOME"] = str(install(tmp_path) / "lib")
    for find in (mpi.find_for_process, lambda: mpi.find_for_job(None, shell)):
        with pytest.raises(
            InitError, match=f"HPCDL_MPI_HOME names .* no libmpi .* try {tmp_path}$"
        ):
            find()
