"""Which shared libraries this process has loaded."""

from __future__ import annotations

import os
import re
from pathlib import Path


def all_loaded(stem: str) -> list[str]:
    """The paths of those whose name before `.so` matches this regular expression."""
    # psutil's memory_maps() counts pages too, which takes ten times as long with torch loaded.
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.finditer(rf"/.*/(?:{stem})\.so[.\d]*$", maps, re.MULTILINE)
    return list(dict.fromkeys(each.group() for each in found))


def find_loaded(stem: str) -> str | None:
    return next(iter(all_loaded(stem)), None)
