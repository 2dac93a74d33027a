"""Finds the program's own line among those of libraries."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterable
from pathlib import Path

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_OWN_FOLDERS = (Path(__file__).parents[1], Path(os.__file__).parent)


def first_line_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")


def program_line_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return program_line((frame.f_code.co_filename, line) for frame, line in frames)


def program_line(calls: Iterable[tuple[str, int]]) -> str:
    """The innermost of these files and lines that is the program's, as " (at FILE:LINE)"."""
    for name, line in reversed(list(calls)):
        file = Path(name)
        if _LIBRARY_FOLDERS.isdisjoint(file.parts) and not any(
            map(file.is_relative_to, _OWN_FOLDERS)
        ):
            return f" (at {file}:{line})"
    return ""
