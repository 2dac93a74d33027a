# flake8: noqa: F403, F405
import re
from pathlib import Path

from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


def library_beside(program: str) -> bytes:
    prefix = Path(program).resolve().parents[1]
    return next((path.read_bytes() for path in prefix.glob("lib*/libmpi.so")), b"")


class Mvapich2Gdr(Package):
    """MVAPICH2-GDR is an MPI that sends straight from the memory of NVIDIA and AMD GPUs.

    It comes only as binaries, so this recipe describes a copy that is installed already.
    """

    homepage = "https://mvapich.cse.ohio-state.edu/userguide/gdr/"
    has_code = False

    executables = ["^mpiname$"]

    version("2.3.7")
    version("2.3.6")
    version("2.3.5")

    provides("mpi@:3.1")

    variant("cuda", default=False, description="Built for NVIDIA GPUs")
    variant("rocm", default=False, description="Built for AMD GPUs")

    requires("+cuda", "+rocm", policy="one_of", msg="MVAPICH2-GDR is built for CUDA or for ROCm")

    @classmethod
    def determine_version(cls, exe: str) -> str:
        output = Executable(exe)("-a", output=str, error=str)
        match = re.search(r"^MVAPICH2(-GDR)? (\S+)", output, re.MULTILINE)
        # Plain MVAPICH2 reads neither variable.
        if match and (
            match.group(1) or re.search(rb"MV2_USE_(GDRCOPY|ROCM)", library_beside(exe))
        ):
            return match.group(2)
        return ""

    @classmethod
    def determine_variants(cls, exes: list, version: str) -> str:
        program = next(iter(exes))
        configuration = Executable(program)("-a", output=str, error=str)
        for_amd = re.search(r"--(enable|with)-(hip|rocm)", configuration)
        return "~cuda+rocm" if for_amd or b"libamdhip" in library_beside(program) else "+cuda~rocm"

    @property
    def libs(self) -> LibraryList:
        return find_libraries("libmpi", root=self.prefix, recursive=True)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        raise InstallError(
            "Spack cannot build MVAPICH2-GDR, which comes only as binaries",
            "Install OSU's package, put its bin on the PATH, run "
            "`spack external find --not-buildable mvapich2-gdr`, and concretize again.",
        )

    def setup_dependent_package(self, module, dependent_spec: Spec) -> None:
        self.spec.mpicc = self.prefix.bin.mpicc
        self.spec.mpicxx = self.prefix.bin.mpicxx
        self.spec.mpifc = self.prefix.bin.mpif90
        self.spec.mpif77 = self.prefix.bin.mpif77

    def setup_run_environment(self, env: EnvironmentModifications) -> None:
        env.set("MV2_PATH", self.prefix)
