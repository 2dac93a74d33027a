"""`hpcdl report`"""

from __future__ import annotations

from pathlib import Path

import click

from hpcdl.cli.output import print_json
from hpcdl.doctor.report import page
from hpcdl.doctor.report.analysis import summarise
from hpcdl.doctor.report.finding import main_finding
from hpcdl.doctor.report.summary import FORMAT


@click.command("report")
@click.argument("timeline", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write (default: NAME.report.html, beside the timeline).",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write a page only with -o.")
def command(timeline: Path, output: Path | None, as_json: bool) -> None:
    """Make an HTML page that says where the time in a TIMELINE went.

    The timeline may be hpcdl's or Horovod's, and may still be growing.

    \b
    Example:
      HOROVOD_TIMELINE=timeline.json hpcdl run -np 4 python train.py
      hpcdl report timeline.json
    """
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
