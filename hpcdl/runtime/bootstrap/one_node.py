"""Start-up on one node without MPI. The launcher's variables give the layout, so no port opens."""

from __future__ import annotations

import os
import socket

from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control.job_folder import JobFolder
from hpcdl.control.secondary_failure import Reporter
from hpcdl.runtime.bootstrap.engine_builder import Bootstrap, Layout
from hpcdl.runtime.discovery import Launch


class OneNode(Bootstrap):
    """`chosen` are the launcher's ranks that take part, unless all do."""

    def __init__(self, launch: Launch, chosen: list[int]) -> None:
        self._launch, self._launched = launch, chosen or list(range(launch.size or 1))
        self._folder = JobFolder.of_this_process() if launch.launcher == "hpcdl run" else None
        self.reporter = Reporter(self._folder, launch.rank, chosen)

    def find_layout(self, tuning: dict[str, int]) -> Layout:
        launched = self._launched
        secret = f"{self._launch.job_name} {launched}".encode()
        hosts = [settings.HOSTNAME.get() or socket.gethostname()] * len(launched)
        if self._folder:
            secret += self._folder.secret()
            if "HPCDL_HOSTS" in os.environ:
                # One machine under several names, which horovodrun counts as several hosts.
                names = os.environ["HPCDL_HOSTS"].split(",")
                hosts = [names[each] for each in launched]
        return Layout(launched.index(self._launch.rank), hosts, [0] * len(hosts), secret, tuning)

    def check_peer(self, peer: int) -> None:
        if self._folder and self._folder.has_exited(self._launched[peer]):
            self.reporter.report(peer)
            raise InitError(f"rank {peer} exited without calling init()")
