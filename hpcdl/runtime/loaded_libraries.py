"""Which shared libraries this process has loaded."""

from __future__ import annotations

import os
import re
from pathlib import Path


def find_loaded(stem: str) -> str | None:
    """The path of the first one whose name before `.so` matches this regular expression."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.search(rf"/.*/(?:{stem})\.so[.\d]*$", maps, re.MULTILINE)
    return found.group() if found else None
