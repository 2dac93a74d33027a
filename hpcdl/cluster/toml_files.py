"""Reads the TOML files that users and administrators write, and checks them against a schema."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import platformdirs

from hpcdl.cluster.errors import ClusterError
from hpcdl.common.wording import nearest

T = TypeVar("T")
Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]
VariableName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


def config_folders(name: str) -> list[Path]:
    """The folders of this name, weakest first: the system's, and then the user's."""
    system = platformdirs.site_config_dir("hpcdl", multipath=True).split(os.pathsep)
    folders = [*reversed(system), platformdirs.user_config_dir("hpcdl")]
    return [Path(folder, name) for folder in folders]


def read_toml(path: Path, version: int | None = None) -> dict[str, Any]:
    """`version` is the one value that the key `format` may have."""
    try:
        tables: dict[str, Any] = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ClusterError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ClusterError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ClusterError(f"{path} is not valid TOML: {error}") from None
    if version and (found := tables.get("format", version)) != version:
        raise ClusterError(f"{path} has format = {found!r}, and this hpcdl reads {version}")
    return tables


def checked(data: object, schema: type[T], source: object, tables: Iterable[type[Table]]) -> T:
    """`tables` are the parts of the schema, whose keys are offered in place of an unknown one."""
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").partition(" - at ")
        place = f" in {place.replace('$.', '').replace('$', '')}" if place else ""
        if unknown := re.fullmatch(r"Object contains unknown field (.*)", problem, re.DOTALL):
            keys = [key for table in tables for key in table.__struct_fields__]
            advice = "it belongs in another table, or above the first [table]"
            advice = advice if unknown[1] in keys else nearest(unknown[1], keys)
            raise ClusterError(f"{source}: unknown key {unknown[1]}{place}; {advice}") from None
        raise ClusterError(f"{source}: {problem}{place}") from None


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key. Any other value, a list too, replaces the one below."""
    result = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        result[key] = merged(below[key], value) if both_tables else value
    return result
