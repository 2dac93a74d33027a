"""-DHPCDL_MPI_HOME checks the site's mpi.h against the binary interface that hpcdl assumes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, conda_prefix, require

pytestmark = pytest.mark.slow


def check_abi(mpi_home, folder):
    """Returns whether the check compiled, and the build's output."""
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
    require(cmake, "needs cmake")
    strict = os.environ.get("HPCDL_TEST_STRICT") == "1"
    options = [f"-DHPCDL_MPI_HOME={mpi_home}", f"-DHPCDL_WERROR={strict}"]
    for command in (
        [cmake, "-S", ROOT, "-B", folder, *options],
        [cmake, "--build", folder, "--target", "mpi_abi_check"],
    ):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if result.returncode != 0:
            break
    return result.returncode == 0, " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize("name", ["mvapich", "mpich", "openmpi"])
def test_each_supported_mpi_passes(name, tmp_path):
    compiled, output = check_abi(conda_prefix(name), tmp_path)
    assert compiled, output
    assert "abi_check.cpp" in output


def test_an_mpi_with_other_constants_fails_the_build(tmp_path):
    (tmp_path / "include").mkdir()
    real_header = conda_prefix("mpich") / "include" / "mpi.h"
    (tmp_path / "include" / "mpi.h").write_text(
        f'#include "{real_header}"\n#undef MPI_BYTE\n#define MPI_BYTE 1\n'
    )
    for header in real_header.parent.glob("mpi?*.h"):
        (tmp_path / "include" / header.name).symlink_to(header)
    compiled, output = check_abi(tmp_path, tmp_path / "build")
    assert not compiled
    assert "MPI_BYTE == Abi::kByte" in output


def test_a_folder_without_mpi_is_refused(tmp_path):
    compiled, output = check_abi(tmp_path, tmp_path / "build")
    assert not compiled
    assert "has no include/mpi.h" in output
