"""Renders the files of slurm_templates/ and modulefiles/."""

from __future__ import annotations

from pathlib import Path

import jinja2

from hpcdl.cluster.module_quoting import tcl_string
from hpcdl.cluster.quoting import directive_word, lua_string, shell_word

_PACKAGE = Path(__file__).resolve().parents[1]


def render(folder: str, name: str, /, **values: object) -> str:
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
    return environment.get_template(name).render(values)
