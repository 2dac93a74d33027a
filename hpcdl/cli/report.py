"""`hpcdl report`"""

from __future__ import annotations

import os
import time
from pathlib import Path

import click

from hpcdl.cli.output import print_json, report
from hpcdl.doctor.report import page
from hpcdl.doctor.report.analysis import summarise
from hpcdl.doctor.report.finding import main_finding
from hpcdl.doctor.report.summary import FORMAT


@click.command("report")
@click.option("--job", metavar="JOB", help="Record a timeline of this running job now.")
@click.option(
    "--seconds", type=click.FloatRange(0.1, 3600), help="For how long, with --job (default 10)."
)
@click.argument(
    "timeline", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write (default: NAME.report.html, beside the timeline).",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write a page only with -o.")
def command(
    job: str | None,
    seconds: float | None,
    timeline: Path | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Make an HTML page that says where the time in a TIMELINE went.

    The timeline may be hpcdl's or Horovod's, and may still be growing.

    \b
    Example:
      HOROVOD_TIMELINE=timeline.json hpcdl run -np 4 python train.py
      hpcdl report timeline.json
      hpcdl report --job 123 --seconds 10
    """
    if (job is None) == (timeline is None) or (seconds and job is None):
        raise click.UsageError("give either a TIMELINE, or --job and perhaps --seconds")
    if timeline is None:
        timeline = _record(str(job), seconds or 10)
        output = output or (None if as_json else Path(f"{timeline.stem}.report.html"))
    if output is None and not as_json:
        stem = timeline.name.removesuffix(".gz").removesuffix(".json")
        output = timeline.with_name(f"{stem}.report.html")
    if output and output.exists() and output.samefile(timeline):
        raise click.UsageError("the page would overwrite the timeline; give another -o")
    summary = summarise(timeline)
    finding = main_finding(summary)
    if as_json:
        print_json({"format": FORMAT, "finding": finding, **vars(summary)})
    else:
        click.echo("\n".join(filter(None, [finding.sentence, finding.advice, *summary.remarks])))
    if output:
        text = page.render(summary, finding, timeline.name)
        try:
            output.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise click.ClickException(
                f"cannot write {output}: {error.strerror}; give -o FILE"
            ) from None
        click.echo(f"The page is {click.format_filename(output)}", err=as_json)


def _record(job: str, seconds: float) -> Path:
    from hpcdl.cluster.slurm.running_job import RunningJob

    running = RunningJob.find(job)
    path = running.folder / f"job-{running.name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    if not any(rank["uses_hpcdl"] for rank in running.ask("stacks")):
        raise click.ClickException(
            f"job {running.name} does not communicate through hpcdl, so it has no timeline. "
            "`hpcdl top` shows which ranks wait; for a timeline, submit it with --backend hpcdl"
        )
    report(f"recording {path} for {seconds:g} s")
    for first in running.ask("timeline", path=str(path), seconds=seconds):
        if "error" in first:
            raise click.ClickException(first["error"])
    if path.name not in os.listdir(path.parent):  # which also makes NFS show it
        raise click.ClickException(f"rank 0 of job {running.name} did not answer")
    return path
