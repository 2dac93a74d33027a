"""Horovod's exception types. hpcdl raises only the first."""

from hpcdl.runtime.errors import CollectiveError

HorovodInternalError = CollectiveError


class HostsUpdatedInterrupt(RuntimeError):
    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but found {version}", name=name)
        self.version = version
        self.installed_version = installed_version
