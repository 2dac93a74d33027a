"""Renders a job's batch script, which holds its per-rank wrapper."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from hpcdl import __version__
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job
from hpcdl.cluster.templates import render

_PARTS = ("directives", "setup", "launch")


def batch_script(job: Job) -> bytes:
    """Bytes, since paths and arguments need not be valid text."""
    values = {"job": job, "version": __version__, "first_set": _first_set}
    parts = {
        name: render("slurm_templates", f"{name}.sh.j2", **values).strip("\n") for name in _PARTS
    }
    if job.site.template:
        return os.fsencode(_from_site_template(Path(job.site.template), parts))
    return os.fsencode(render("slurm_templates", "job.sbatch.j2", job=job, **parts))


def _first_set(names: Sequence[str]) -> str:
    """The shell's expression for the first of some variables that has a value."""
    return f"${{{names[0]}:-{_first_set(names[1:])}}}" if names[1:] else f"${names[0]}"


def _from_site_template(path: Path, parts: dict[str, str]) -> str:
    try:
        # Reading it as text also turns CRLF, which sbatch rejects, into LF.
        source = path.read_text(encoding="utf-8-sig")
        # Jinja would take bash's ${#list[@]} for the start of a comment.
        template = jinja2.Template(
            source, undefined=jinja2.StrictUndefined, comment_start_string="{##"
        )
        text: str = template.render(parts)
    except (OSError, UnicodeDecodeError, jinja2.TemplateError) as error:
        raise ClusterError(f"cannot use the template {path}: {error}") from None
    if not text.startswith("#!") or not all(part in text for part in parts.values()):
        needed = ", ".join(f"{{{{ {name} }}}}" for name in _PARTS)
        raise ClusterError(f"the template {path} must start with #!/bin/bash and hold {needed}")
    return text + "\n"
