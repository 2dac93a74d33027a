"""What text can stand in a modulefile, and how Tcl spells it."""

from __future__ import annotations

import os
import re

from hpcdl.cluster.errors import ClusterError


def tcl_string(text: str | os.PathLike[str]) -> str:
    """Always ASCII, so that the user's locale does not change the bytes that come out."""
    raw = os.fsencode(text)
    escaped = re.sub(rb'[\\"$\[\]{}]|[^ -~]', lambda byte: b"\\%03o" % ord(byte[0]), raw)
    quoted = f'"{escaped.decode()}"'
    return quoted if raw.isascii() else f"[encoding convertfrom {quoted}]"


def check_search_folder(folder: os.PathLike[str], variable: str) -> None:
    if os.pathsep in os.fspath(folder):
        raise ClusterError(f"{folder} cannot go on the {variable}, because it has a colon")


def check_value(text: str | os.PathLike[str]) -> None:
    if not os.fspath(text).isprintable():
        raise ClusterError(f"a module cannot hold {os.fspath(text)!r}: it is not printable text")
