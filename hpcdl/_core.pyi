from collections.abc import Callable, Sequence

from hpcdl.runtime.transport import Transport as PythonTransport

DTYPES: list[str]
KINDS: list[str]
BLOCKING: int
PROMPT: int
BATCHED: int
SIMD: str
COMPILER: str
SITE_MPI_HOME: str
SITE_NCCL_HOME: str
GPU: str
GPU_VERSION: str
GPU_ROUTE: str

def address_of(contiguous: object, /) -> int: ...
def prepare_last_words(engine: Engine, /) -> None: ...
def say_recent_operations() -> None: ...
def start_timeline(engine: Engine, path: bytes, mark_cycles: bool, network: str, /) -> None: ...
def stop_timeline(engine: Engine, /) -> None: ...

class Transport:
    def __init__(self, transport: PythonTransport, /) -> None: ...
    def allgather(self, rank: int, size: int, mine: bytes, /) -> list[bytes]: ...

class MpiLibrary:
    def __init__(self, path: str, /) -> None: ...
    @property
    def version(self) -> str: ...
    @property
    def is_open_mpi(self) -> bool: ...
    def start(self) -> int: ...
    def place_in_world(self) -> tuple[int, int]: ...

class MpiTransport(Transport):
    def __init__(
        self, library: MpiLibrary, fortran_handle: int | None, ranks: Sequence[int], /
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

class SharedFile:
    def __init__(self, descriptor: int = ..., /) -> None: ...
    @property
    def descriptor(self) -> int: ...

class DeviceRuntime:
    def __init__(self, path: str, /) -> None: ...
    def device_count(self) -> int: ...

class NcclLibrary:
    def __init__(self, path: str, /) -> None: ...
    @property
    def version(self) -> int: ...

class SetLane:
    @property
    def gpu_route(self) -> str: ...

class Buffer:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Handle:
    def wait(self) -> None: ...
    def poll(self) -> bool: ...
    def succeeded(self) -> bool: ...
    def take_result(self, index: int, /) -> tuple[Buffer, int]: ...
    def received_splits(self) -> list[int]: ...
    def last_joined(self) -> int: ...

class Engine:
    def __init__(
        self,
        rank: int,
        node_of_rank: Sequence[int],
        hosts: Sequence[str],
        memory: SharedFile,
        network: Transport | None,
        sockets: dict[int, int],
        chunk_bytes: int,
        cache_capacity: int,
        stall_warning_seconds: int = 0,
        stall_shutdown_seconds: int = 0,
        fusion_bytes: int = ...,
    ) -> None: ...
    def submit(
        self,
        lane: SetLane,
        kind: int,
        urgency: int,
        name: str | None,
        tensors: list[tuple[int, int, int, tuple[int, ...], object, int]],
        keep_alive: object,
        op: int,
        prescale: float,
        postscale: float,
        peer: int,
        tag: int,
        splits: Sequence[int] | None,
        on_done: Callable[[], object] | None,
        /,
    ) -> Handle:
        """A blocking call returns None, unless the handle holds a result."""
    def add_set(self, ranks: Sequence[int], /) -> SetLane: ...
    def remove_set(self, lane: SetLane, /) -> None: ...
    def wait_or_give_way(self, lane: SetLane, handle: Handle, /) -> bool: ...
    def use_gpu(
        self,
        runtime: DeviceRuntime,
        is_rocm: bool,
        index: int,
        route: str,
        nccl: NcclLibrary | None,
        gpu_aware_network: Transport | None,
        window_bytes: int,
        nccl_timeout_seconds: int,
        on_spoiled_results: Callable[[bytes, int], None],
    ) -> None: ...
    def stop(self, event: str, everyone: bool, /) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def disown_after_fork(self) -> None: ...
