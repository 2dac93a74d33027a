"""Renders the files of slurm_templates/ and modulefiles/."""

from __future__ import annotations

import functools
from pathlib import Path

import jinja2

from hpcdl.cluster.quoting import directive_word, lua_string, shell_word, tcl_string

_PACKAGE = Path(__file__).resolve().parents[1]


def render(folder: str, name: str, /, **values: object) -> str:
    return _environment(folder).get_template(name).render(values)


@functools.cache
def _environment(folder: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        # A wheel has the folder inside the package, and a checkout has it alongside.
        loader=jinja2.FileSystemLoader([_PACKAGE / folder, _PACKAGE.parent / folder]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        shell=shell_word, directive=directive_word, lua=lua_string, tcl=tcl_string
    )
    return environment
