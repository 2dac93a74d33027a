"""Reads the events of a Chrome trace one by one, also from a file that is unfinished or damaged."""

from __future__ import annotations

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcdl.common.command_error import CommandError

# No event is longer, and at most twice this is held in memory.
_WINDOW_CHARACTERS = 2 << 20
_MOST_DAMAGED = 1000
_OPENING = re.compile(r'\s*(\{\s*"traceEvents"\s*:\s*)?\[')
_SEPARATOR = re.compile(r"[\s,]*")
_EVENT_START = re.compile(r'\{\s*"(ph|name)"')


class TimelineError(CommandError):
    """The file cannot be reported on. The message says why."""


class EventStream:
    """Horovod breaks no lines between events, so this goes by JSON's own syntax."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_cut_off = False
        self.damaged = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        decode, separator = json.JSONDecoder().raw_decode, _SEPARATOR.match
        chunks = self._chunks()
        text = next(chunks, "")
        position = self._opening(text)
        has_more = True
        while True:
            if has_more and len(text) - position < _WINDOW_CHARACTERS:
                more = next(chunks, "")
                text, position, has_more = text[position:] + more, 0, bool(more)
                continue
            position = separator(text, position).end()  # type: ignore[union-attr]
            if text.startswith("]", position):
                return
            try:
                event, position = decode(text, position)
            except (ValueError, RecursionError):
                following = _EVENT_START.search(text, position + 1)
                if following is None and not has_more:
                    self.is_cut_off = True
                    return
                self.note_damage()
                position = following.start() if following else len(text)
                continue
            if isinstance(event, dict):
                yield event
            else:
                self.note_damage()

    def note_damage(self) -> None:
        self.damaged += 1
        if self.damaged > _MOST_DAMAGED:
            raise TimelineError(
                f"{self.path} is no timeline, or badly damaged: over {_MOST_DAMAGED} of its "
                "entries are not events"
            )

    def _opening(self, text: str) -> int:
        if not text.strip():
            raise TimelineError(f"{self.path} is empty; if its job has only just started, wait")
        opening = _OPENING.match(text)
        if opening is None:
            raise TimelineError(
                f"{self.path} is no timeline: it starts with {text.lstrip()[:30]!r}, not with `[`. "
                "Give the file that HOROVOD_TIMELINE or start_timeline() named"
            )
        return opening.end()

    def _chunks(self) -> Iterator[str]:
        opener: Any = gzip.open if self.path.suffix == ".gz" else open
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors="replace") as file:
                while chunk := _read_window(file):
                    yield chunk
        except (OSError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise TimelineError(f"cannot read {self.path}: {cause}") from None


def _read_window(file: Any) -> str:
    """In small parts, so that a gzip file that was cut off loses only the last of them."""
    parts: list[str] = []
    with contextlib.suppress(EOFError):
        while len(parts) < _WINDOW_CHARACTERS // 4096 and (part := file.read(4096)):
            parts.append(part)
    return "".join(parts)
