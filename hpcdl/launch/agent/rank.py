"""One rank's process."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpcdl.launch.agent.signals import signal_name
from hpcdl.launch.command import explain_start_failure


@dataclass(frozen=True)
class RankSpec:
    rank: int
    command: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Exit:
    rank: int
    at: float
    code: int  # As a shell gives it: 128 plus the number of a fatal signal.
    signal: int | None = None
    fate: str | None = None  # What became of one that was given up on.

    def __str__(self) -> str:
        if self.fate:
            return self.fate
        if self.signal:
            return f"was killed by {signal_name(self.signal)}"
        return f"exited with code {self.code}"


class RankProcess:
    def __init__(self, spec: RankSpec, on_exit: Callable[[Exit], None]) -> None:
        self.rank = spec.rank
        try:
            self._process = subprocess.Popen(
                spec.command,
                env=spec.environment,
                stdin=None if spec.rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Ctrl-C then arrives once, through the launcher. Unlike a mere process group,
                # a session may still read the terminal.
                start_new_session=True,
            )
        except OSError as error:
            raise explain_start_failure(spec.command, spec.environment, error) from error
        assert self._process.stdout and self._process.stderr
        self.pid = self._process.pid
        self.stdout, self.stderr = self._process.stdout, self._process.stderr
        self._waiter = threading.Thread(target=self._report_exit, args=(on_exit,), daemon=True)
        self._waiter.start()

    def close(self) -> None:
        """For when the process has been killed. One that is stuck in the kernel is left."""
        self._waiter.join(timeout=1)
        self._process.poll()
        self.stdout.close()
        self.stderr.close()

    def _report_exit(self, on_exit: Callable[[Exit], None]) -> None:
        # Left unreaped, the id stays ours, and signals to its group cannot hit a stranger.
        status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert status
        if status.si_code == os.CLD_EXITED:
            on_exit(Exit(self.rank, time.monotonic(), status.si_status))
        else:
            on_exit(Exit(self.rank, time.monotonic(), 128 + status.si_status, status.si_status))
