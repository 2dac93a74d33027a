"""Build probes that need no framework to be imported."""

from hpcdl.horovodrun.build_report import has_front_end
from hpcdl.runtime.api import probes


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    return has_front_end(ext_base_name)


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return has_front_end(ext_base_name) and (probes.cuda_built() or probes.rocm_built())


def mpi_built(verbose: bool = False) -> bool:
    return probes.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return probes.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    return probes.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return probes.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return probes.ccl_built()
