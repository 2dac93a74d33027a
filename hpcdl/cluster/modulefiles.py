"""Writes the Lmod module of an installation into a module tree."""

from __future__ import annotations

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hpcdl import __version__
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.installation import Installation
from hpcdl.cluster.templates import render

SHORT_NAME = "hpcdl-pytorch"
_SEAL = b"-- hpcdl modules install replaces this file only while it matches sha256:"


@dataclass(frozen=True)
class InstalledModule:
    full_name: str
    path: Path
    replaced_another: bool
    owns_short_name: bool


def install_module(installation: Installation, tree: Path) -> InstalledModule:
    if os.pathsep in str(tree):
        raise ClusterError(f"{tree} cannot go on the MODULEPATH, because it has a colon")
    major, minor = installation.python_version
    name = f"{SHORT_NAME}-py{major}{minor}-{installation.accelerator}"
    path = tree / name / f"{__version__}.lua"
    text = render("modulefiles", "hpcdl.lua.j2", installation=installation, version=__version__)
    contents = _sealed(text.encode())

    previous = path.read_bytes() if path.exists() else contents
    if previous != _sealed(previous.partition(b"\n")[2]):
        raise ClusterError(
            f"{path} was edited or was not written by hpcdl, so it is left as it is; "
            "move it away and run this again"
        )
    _write_for_everyone(path, contents)
    owns_short_name = _link_unless_taken(tree / SHORT_NAME / path.name, path)
    return InstalledModule(f"{name}/{__version__}", path, previous != contents, owns_short_name)


def _sealed(body: bytes) -> bytes:
    return _SEAL + hashlib.sha256(body).hexdigest().encode() + b"\n" + body


def _write_for_everyone(path: Path, contents: bytes) -> None:
    _make_public_folder(path.parent)
    # Renamed into place, so that a user who loads the module meanwhile never gets half of it.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(contents)
    os.chmod(draft.name, 0o644)
    os.replace(draft.name, path)


def _link_unless_taken(link: Path, target: Path) -> bool:
    """The first variant of a version gets the short name, and a later one leaves it alone."""
    _make_public_folder(link.parent)
    if not link.exists():
        link.unlink(missing_ok=True)  # its variant has been removed
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
    return link.samefile(target)


def _make_public_folder(folder: Path) -> None:
    """Whatever the umask. A folder that exists keeps the permissions that its owner chose."""
    if not folder.is_dir():
        _make_public_folder(folder.parent)
        folder.mkdir()
        folder.chmod(folder.stat().st_mode | 0o755)
