"""What a site profile can say. docs/sites.md explains the keys."""

# No postponed annotations: msgspec evaluates them, and Python 3.9 has no `X | Y`.
from typing import Annotated, Union

import msgspec

from hpcdl.cluster.toml_files import Table, Text, VariableName

FORMAT_VERSION = 1
FRAMEWORKS = ("pytorch", "tensorflow", "mxnet")
ACCELERATORS = ("cpu", "cuda", "rocm")
GPU_REQUESTS = ("gpus-per-node", "gres", "gpus-per-task", "none")

Count = Annotated[int, msgspec.Meta(ge=0)]
TextOrCount = Union[Text, Count]


class Partition(Table, frozen=True):
    """A limit of 0 is none, except that -1 is for GPUs: a partition can have 0 of those."""

    max_nodes: Count = 0
    max_time: TextOrCount = 0
    gpus_per_node: Annotated[int, msgspec.Meta(ge=-1)] = -1
    cpus_per_node: Count = 0


class SiteLauncher(Table, frozen=True):
    command: tuple[Text, ...] = ()
    torchrun: Text = ""


class Container(Table, frozen=True):
    command: tuple[Text, ...] = ()
    srun_options: tuple[Text, ...] = ()
    sbatch: tuple[Text, ...] = ()


class Site(Table, frozen=True):
    format: int = FORMAT_VERSION
    description: Text = ""

    partition: Text = ""
    account: Text = ""
    qos: Text = ""
    constraint: Text = ""
    time: TextOrCount = ""
    mem: TextOrCount = ""
    cpus_per_task: Count = 0
    gpus_per_node: TextOrCount = ""
    sbatch: tuple[Text, ...] = ()
    gpu_request: str = GPU_REQUESTS[0]
    forbidden_directives: tuple[Text, ...] = ()
    required_directives: tuple[Text, ...] = ()

    modules: tuple[Text, ...] = ()
    mpi_home: Text = ""
    mpi_stack: Text = ""
    gdrcopy_lib: Text = ""
    framework: str = ""
    accelerator: str = ""

    launcher: Text = ""
    ssh_between_nodes: bool = True
    srun_mpi: Text = ""
    cpu_bind: Text = ""
    gpu_bind: Text = ""
    master_suffix: Text = ""
    master_ip: bool = False
    master_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0

    login_shell: bool = False
    setup: tuple[Text, ...] = ()
    rank_setup: tuple[Text, ...] = ()
    template: Text = ""
    jobs_folder: Text = ""

    variables: dict[VariableName, Union[Text, int]] = {}  # noqa: RUF012 (msgspec copies it)
    partitions: dict[Text, Partition] = {}  # noqa: RUF012
    launchers: dict[Text, SiteLauncher] = {}  # noqa: RUF012
    container: Container = Container()
