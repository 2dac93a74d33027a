"""How a launcher labels its ranks' output, and where it keeps copies."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path

from hpcdl.launch.command import LaunchError
from hpcdl.launch.output.output_file import OutputFile


@dataclass(frozen=True)
class OutputStyle:
    program: str = "hpcdl run"
    label: str = "[{rank}] "
    """May also have `{stream}` and `{time}`."""
    copies: str | None = None
    """The folder for `rank.N/stdout` and `rank.N/stderr`."""

    def prefix(self, rank: int, stream: str) -> str:
        return self.label.format(rank=rank, stream=stream, time=time.asctime())

    def open_copy(self, rank: int, size: int, stream: str) -> OutputFile | None:
        if self.copies is None:
            return None
        path = Path(self.copies, f"rank.{rank:0{len(str(size - 1))}}", stream)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            raise LaunchError(f"cannot write the output to {path}: {error.strerror}") from None
        return OutputFile(descriptor, str(path))
