"""Renders a summary as one HTML page that needs no network and runs no script."""

from __future__ import annotations

import heapq
from pathlib import Path

import jinja2

from hpcdl import __version__
from hpcdl.common.units import format_rate, format_seconds, format_size
from hpcdl.common.wording import counted
from hpcdl.doctor.report import plots
from hpcdl.doctor.report.finding import CACHE_ADVICE, MainFinding
from hpcdl.doctor.report.summary import Summary

_MOST_RANKS = 16


def render(summary: Summary, finding: MainFinding, timeline_name: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        seconds=lambda seconds: format_seconds(seconds) if seconds else "0",
        size=lambda size: format_size(size) if size else "-",
        rate=format_rate,
        counted=counted,
        place=lambda percent: f"{percent:.2f}%",
        of=lambda part, whole: 100 * part / whole if whole else 0,
        percent=lambda percent: "<1%" if 0 < percent < 0.5 else f"{percent:.0f}%",
    )
    latest = heapq.nlargest(_MOST_RANKS, summary.ranks, key=lambda rank: rank.delay_seconds)
    return environment.get_template("page.html.j2").render(
        summary=summary,
        finding=finding,
        name=timeline_name,
        version=__version__,
        host_count=len({rank.host for rank in summary.ranks if rank.host}),
        ranks=sorted(latest, key=lambda rank: rank.rank),
        columns=plots.columns(summary.slices),
        time_ticks=plots.time_ticks(summary.seconds.total),
        bandwidth=plots.bandwidth(summary.message_sizes),
        cache_advice=CACHE_ADVICE,
    )
