"""`hpcdl doctor`"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
from click.core import ParameterSource

from hpcdl.cli.output import exiting_on_errors, json_option, report
from hpcdl.cluster.errors import ClusterError
from hpcdl.common.wording import counted
from hpcdl.doctor import findings
from hpcdl.doctor.bundle import Bundle
from hpcdl.doctor.findings import Finding
from hpcdl.doctor.logs import rule_files
from hpcdl.doctor.logs.diagnosis import Diagnosis
from hpcdl.doctor.logs.job import Job

_CHECK_OPTIONS = ("timeout", "no_collective", "accelerator")


class _Answer(NamedTuple):
    found: list[Finding]
    text: str
    details: dict[str, object]
    """More keys for the JSON."""


@click.command("doctor")
@click.option("--job", metavar="JOB", help="Read this job's logs, and ask Slurm how it ended.")
@json_option
@click.option(
    "--bundle",
    "bundle_name",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Also write a .tar.gz for a bug report, with secrets removed.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=1),
    default=60,
    metavar="SECONDS",
    help="How long the nodes' checks and each collective may take (default 60).",
)
@click.option("--no-collective", is_flag=True, help="Skip the closing collectives.")
@click.option(
    "--accelerator",
    type=click.Choice(["cpu", "cuda", "rocm"]),
    help="What the job will use (default: what the nodes have).",
)
@click.argument(
    "logs",
    nargs=-1,
    metavar="[LOG]...",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
def command(
    logs: tuple[Path, ...],
    job: str | None,
    as_json: bool,
    bundle_name: str | None,
    timeout: float,
    no_collective: bool,
    accelerator: str | None,
) -> None:
    """Say why a job failed, from the LOGs of that one job (- is stdin) or with --job.

    With neither, check this environment, and inside an allocation every node.

    The exit code is 1 for errors, 3 for only warnings, and 2 if nothing could be checked.
    """
    reads_logs = bool(logs) or job is not None
    source_of = click.get_current_context().get_parameter_source
    for name in _CHECK_OPTIONS if reads_logs else ():
        if source_of(name) is ParameterSource.COMMANDLINE:
            option = f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{option} is for checking the environment, without a log")
    with exiting_on_errors(exit_code=2):  # 1 says that errors were found
        bundle = None if bundle_name is None else _new_bundle(bundle_name)
        answer: _Answer | None
        if reads_logs:
            answer = _after_a_run(list(dict.fromkeys(logs)), job, bundle)
        else:
            answer = _before_a_run(timeout, not no_collective, accelerator)
        if answer is None:
            return
        text = findings.as_json(answer.found, **answer.details) if as_json else answer.text
        click.echo(_printable(text))
        if bundle:
            bundle.write(answer.found, answer.text)
            report(f"wrote {bundle.path}; look through it before you pass it on")
    sys.exit(findings.exit_code(answer.found))


def _new_bundle(name: str) -> Bundle:
    return Bundle(Path(name or time.strftime("hpcdl-bundle-%Y%m%d-%H%M%S.tar.gz")), os.environ)


def _after_a_run(logs: list[Path], job_id: str | None, bundle: Bundle | None) -> _Answer:
    rules = rule_files.load_rules(rule_files.site_files(os.environ))
    tap = bundle.tap if bundle else None
    if job_id is not None:
        job = Job.find(job_id, Path.cwd())
        found = job.findings(lambda: Diagnosis(rules, tap), logs)
        if bundle:
            bundle.add_job(job)
        return _Answer(found, findings.as_text(found, f"No problem found in {job}."), {})
    diagnosis = Diagnosis(rules, tap)
    for path in logs:
        diagnosis.read_file(path)
    found, lines = diagnosis.findings(), counted(diagnosis.lines_read, "line")
    if not diagnosis.lines_read and not found:
        raise ClusterError(f"nothing to read in {', '.join(map(str, logs))}; --job asks Slurm")
    return _Answer(found, findings.as_text(found, f"No problem found in {lines}."), {})


def _before_a_run(timeout: float, collective: bool, accelerator: str | None) -> _Answer | None:
    """None on the ranks of a launcher for which another one speaks."""
    from hpcdl.doctor.preflight.run import run_preflight

    result = run_preflight(timeout, collective, accelerator)
    if not result.nodes:
        return None
    checked = [f"Checked on {counted(len(result.nodes), 'node')}:", *result.passed]
    text = findings.as_text(result.findings) + "\n\n" + "\n  ".join(checked)
    return _Answer(result.findings, text, {"passed": result.passed, "nodes": result.nodes})


def _printable(text: str) -> str:
    """A log may hold characters that this shell's locale lacks."""
    encoding = sys.stdout.encoding
    return text.encode(encoding, "replace").decode(encoding)
