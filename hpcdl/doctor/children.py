"""Runs the checks that may crash or hang, and reads what they report."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# srun breaks lines of over 1024 bytes, and mixes the parts with those of other tasks.
_PIECE_LENGTH = 700
_PIECE = re.compile(r"hpcdl-doctor<([^>]+)>(.*)<(more|end)>")
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """None if its time ran out."""
    seconds_allowed: float
    messages: Mapping[str, Any]
    lines: Sequence[str]
    """Everything else that it printed."""

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"did not finish within {self.seconds_allowed:g} s"
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"failed with exit code {self.status}" if self.status else "gave no answer"


def python_command(module: str, *arguments: str, package: str = "hpcdl.doctor") -> list[str]:
    """Calls `main()` in a module, and imports nothing from the current directory."""
    start = f"import sys; sys.path = list(filter(None, sys.path)); import {package}.{module}"
    return [sys.executable, "-c", f"{start} as m; m.main(*sys.argv[1:])", *arguments]


def tell(topic: str, message: object) -> None:
    """In a child: puts `message` into the parent's `Outcome.messages[topic]`."""
    text = json.dumps(message)
    for start in range(0, len(text), _PIECE_LENGTH):
        end = start + _PIECE_LENGTH
        line = f"hpcdl-doctor<{topic}>{text[start:end]}<{'more' if text[end:] else 'end'}>\n"
        os.write(1, line.encode())


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> Outcome:
    # A file, since a pipe would stay open for as long as any stray descendant lives.
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(127, seconds, {}, [f"cannot run {command[0]}: {error.strerror}"])
        status = _wait_or_end(child, seconds)
        output.seek(0)
        return Outcome(status, seconds, *_sort_out(output.read().decode(errors="replace")))


def _wait_or_end(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            # SIGTERM first, so that a launcher takes its ranks along.
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, number)
                    child.wait(_GRACE_SECONDS)


def _sort_out(output: str) -> tuple[dict[str, Any], list[str]]:
    pieces: dict[str, str] = defaultdict(str)
    messages, lines = {}, []
    for line in output.splitlines():
        if piece := _PIECE.search(line):
            pieces[piece[1]] += piece[2]
            if piece[3] == "end":
                with contextlib.suppress(ValueError):  # other output has landed in the middle
                    messages[piece[1]] = json.loads(pieces.pop(piece[1]))
        elif line.strip():
            lines.append(line.rstrip())
    return messages, lines
