"""Horovod's exception types. hpcdl never raises the last."""

from hpcdl.elastic.errors import HostsUpdatedInterrupt  # noqa: F401
from hpcdl.runtime.errors import CollectiveError

HorovodInternalError = CollectiveError


class HorovodVersionMismatchError(ImportError):
    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but found {version}", name=name)
        self.version = version
        self.installed_version = installed_version
