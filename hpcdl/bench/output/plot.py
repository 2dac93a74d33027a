"""Draws the results as one SVG image that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

from hpcdl.bench.output.tables import LIBRARY_TITLES
from hpcdl.bench.results import Results
from hpcdl.bench.worker.plan import BACKEND, BARRIER, COPY
from hpcdl.common.units import format_round_seconds, format_seconds, format_size

_PANEL_WIDTH, _HEIGHT = 470, 400
_TOP, _BOTTOM = 50, 325
_GREY, _RULE = "#555", "#ddd"
# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = {
    "hpcdl": "#0072b2",
    BACKEND: "#56b4e9",
    "mpi4py": "#009e73",
    "gloo": "#e69f00",
    "nccl": "#e69f00",
    "horovod": "#cc79a7",
    COPY: "#888",
}
_BARS = {"hpcdl": "hpcdl", BACKEND: "DDP on hpcdl", "gloo": "DDP on Gloo", "nccl": "DDP on NCCL"}


def draw(results: Results) -> str:
    steps = [row for row in results["steps"] if "overhead" in row]
    wanted = ((_allreduce, results["allreduce"]), (_overheads, steps))
    panels = ["\n".join(panel(rows)) for panel, rows in wanted if rows]
    width = _PANEL_WIDTH * len(panels)
    hosts = f"{len(results['hosts'])} hosts" if results["hosts"] else "one host"
    caption = f"hpcdl bench: {results['ranks']} ranks on {hosts}, {results['host']['cpu']}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
            f'viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12" role="img">',
            f"<title>{escape(caption)}</title>",
            f'<rect width="{width}" height="{_HEIGHT}" fill="white"/>',
            *(
                f'<g transform="translate({_PANEL_WIDTH * place})">\n{panel}\n</g>'
                for place, panel in enumerate(panels)
            ),
            _text(16, _HEIGHT - 14, caption),
            "</svg>\n",
        ]
    )


def _allreduce(rows: Sequence[Results]) -> Iterator[str]:
    left, right = 66, _PANEL_WIDTH - 80
    curves = {
        name: [math.log10(row["timings"][name]["seconds"]) for row in rows]
        for name in LIBRARY_TITLES
        if name in rows[0]["timings"]
    }
    every = [power for curve in curves.values() for power in curve]
    low, high = math.floor(min(every)), math.floor(max(every)) + 1
    powers = [math.log2(row["bytes"]) for row in rows]
    span = powers[-1] - powers[0] or 1
    xs = [left + (right - left) * (power - powers[0]) / span for power in powers]

    def y_of(power: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low)

    yield _title("Allreduce time, float32 (lower is better)")
    for power in range(low, high + 1):
        yield _line(left, y_of(power), right, y_of(power))
        yield _text(left - 8, y_of(power) + 4, format_round_seconds(10.0**power), "end")
    labelled = -math.inf
    for x, row in zip(xs, rows):
        if x - labelled >= 46:
            yield _line(x, _TOP, x, _BOTTOM + 4)
            yield _text(x, _BOTTOM + 20, format_size(row["bytes"]), "middle")
            labelled = x

    label_y = -math.inf
    for name in sorted(curves, key=lambda name: -curves[name][-1]):
        ys, colour = list(map(y_of, curves[name])), _COLOURS[name]
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))
        stroke = f'stroke="{colour}" stroke-dasharray="{"4 3" if name == COPY else "none"}"'
        yield f'<polyline points="{points}" fill="none" stroke-width="2" {stroke}/>'
        for x, y in zip(xs, ys):
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>'
        label_y = max(ys[-1] + 4, label_y + 14)
        yield _text(xs[-1] + 8, label_y, LIBRARY_TITLES[name], colour=colour)


def _overheads(rows: Sequence[Results]) -> Iterator[str]:
    """Each model has its own scale, since their steps differ a hundredfold."""
    left, length = 112, _PANEL_WIDTH - 190
    names = [name for name in _BARS if name in rows[0]["overhead"]["seconds"]]
    pitch = min(24.0, (_BOTTOM + 35 - _TOP) / len(rows) / (len(names) + 1.4))
    y = float(_TOP)
    yield _title("Time beyond a step with only a barrier (lower is better)")
    for row in rows:
        seconds = row["overhead"]["seconds"]
        longest = max(*seconds.values(), 1e-9)
        barrier = format_seconds(row["timings"][BARRIER]["seconds"])
        yield _text(16, y + 8, f"{row['model']}: {barrier} with only a barrier", colour="black")
        for name in names:
            y += pitch
            width = length * max(seconds[name], 0) / longest
            yield _text(left - 8, y + 8, _BARS[name], "end")
            yield (
                f'<rect x="{left}" y="{y + 4 - 0.38 * pitch:.1f}" width="{width:.1f}" '
                f'height="{0.76 * pitch:.1f}" fill="{_COLOURS[name]}"/>'
            )
            yield _text(left + width + 6, y + 8, format_seconds(seconds[name]))
        y += 1.4 * pitch


def _title(words: str) -> str:
    return f'<text x="16" y="26" font-size="14" font-weight="bold">{words}</text>'


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = _GREY) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{_RULE}"/>'
