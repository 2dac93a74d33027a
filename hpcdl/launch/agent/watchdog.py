"""A process that outlives a killed launcher just long enough to clean up its job."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from hpcdl.launch.agent.processes import JobProcesses

PACKAGE_PARENT = Path(__file__).resolve().parents[3]


@contextlib.contextmanager
def watchdog(folder: Path) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the process id of each new rank, or negated, of a reaped one."""
    process = subprocess.Popen(
        [sys.executable, "-m", "hpcdl.launch.agent.watchdog", str(folder)],
        # From there it imports this very hpcdl, and none of the user's files.
        cwd=PACKAGE_PARENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )

    def watch(rank_pid: int) -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b"%d\n" % rank_pid)

    with process:
        try:
            yield watch
        finally:
            process.kill()


def _clean_up_after_launcher(folder: Path) -> None:
    # A scheduler may signal every process of the allocation.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    rank_pids: set[int] = set()
    for pid in map(int, sys.stdin):  # The pipe closes when the launcher dies.
        rank_pids.add(pid) if pid > 0 else rank_pids.discard(-pid)
    JobProcesses(folder, rank_pids).end()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after_launcher(Path(sys.argv[1]))
