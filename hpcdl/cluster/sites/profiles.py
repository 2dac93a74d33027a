"""Finds the layers of a site profile and merges them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.cluster import time_limit
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.request import ACCELERATORS, FRAMEWORKS
from hpcdl.cluster.sites import schema
from hpcdl.cluster.sites.schema import FORMAT_VERSION, GPU_REQUESTS, Site
from hpcdl.cluster.toml_files import checked, config_folders, merged, read_toml
from hpcdl.common.wording import nearest

SITE_VARIABLE = "HPCDL_SITE"
DEFAULT_NAME = "default"
PROJECT_FILE = "hpcdl.toml"
_TABLES = (Site, schema.Partition, schema.SiteLauncher, schema.Container)
_PATH_KEYS = ("mpi_home", "gdrcopy_lib", "template", "jobs_folder")
_CHOICES = {"gpu_request": GPU_REQUESTS, "framework": FRAMEWORKS, "accelerator": ACCELERATORS}


@dataclass(frozen=True)
class Profile:
    name: str
    files: list[Path]
    site: Site


def user_folder() -> Path:
    return config_folders("sites")[-1]


def named_profiles() -> dict[str, list[Path]]:
    """The files of each name, weakest first: shipped example, system, user."""
    profiles: dict[str, list[Path]] = {}
    for folder in (Path(__file__).parent, *config_folders("sites")):
        for path in sorted(folder.glob("*.toml")):
            profiles.setdefault(path.stem, []).append(path)
    return profiles


def chosen_profile(choice: str | None, environment: Mapping[str, str]) -> tuple[str, Path | None]:
    """The profile's name, and its file if it was chosen by one."""
    choice = choice or environment.get(SITE_VARIABLE) or DEFAULT_NAME
    if os.sep in choice or choice.endswith(".toml"):
        return Path(choice).stem, Path(choice).absolute()
    return choice, None


def load_site(choice: str | None, directory: Path, environment: Mapping[str, str]) -> Profile:
    """`choice` is a name or a file. Without any file at all, the profile is empty."""
    name, file = chosen_profile(choice, environment)
    known = named_profiles()
    files = known.get(name, [])
    if file:
        files = [file, *(path for path in files if path.parent == user_folder() and path != file)]
    elif not files and name != DEFAULT_NAME:
        raise ClusterError(f"there is no site profile {name!r}; {nearest(name, known)}")
    if (directory / PROJECT_FILE).exists():
        files = [*files, directory / PROJECT_FILE]
    return Profile(name, files, site_from(files))


def site_from(files: list[Path]) -> Site:
    keys: dict[str, Any] = {}
    for path in files:
        keys = merged(keys, _read_layer(path))
    return checked(keys, Site, "the site profile", _TABLES)


def _read_layer(path: Path) -> dict[str, Any]:
    # To TOML, a time limit without quotes, such as 02:00:00, is a time of day.
    keys: dict[str, Any] = msgspec.to_builtins(read_toml(path, FORMAT_VERSION))
    site = checked(keys, Site, path, _TABLES)
    for key, choices in _CHOICES.items():
        if key in keys and keys[key] not in choices:
            raise ClusterError(f"{path}: {key} is {keys[key]!r}; {nearest(keys[key], choices)}")
    time_limit.minutes_in(site.option_defaults().get("time", "0"), f"{path}: time")
    for name, partition in site.partitions.items():
        time_limit.minutes_in(str(partition.max_time), f"{path}: partitions.{name}.max_time")
    # Any other path is looked up later, but this one would be created.
    for name in re.findall(r"\$\{?(\w+)", site.jobs_folder):
        if not os.environ.get(name):
            raise ClusterError(f"{path}: jobs_folder uses ${name}, which is not set")
    for key in _PATH_KEYS:
        if keys.get(key):
            keys[key] = str(path.parent / os.path.expanduser(os.path.expandvars(keys[key])))
    return keys
