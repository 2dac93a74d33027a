"""Where the marks of the page's plots go, in percent, so that they fit a window of any width."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdl.common.units import format_round_seconds, format_size
from hpcdl.doctor.report.summary import MessageSize, TimeSpent

_MOST_TICKS = 5


@dataclass(frozen=True)
class Tick:
    place: float
    label: str


@dataclass(frozen=True)
class Column:
    left: float
    width: float
    start_seconds: float
    spent: TimeSpent


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    size: MessageSize


@dataclass(frozen=True)
class Bandwidth:
    series: dict[str, list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def columns(slices: Sequence[TimeSpent]) -> list[Column]:
    total, start, found = sum(each.total for each in slices), 0.0, []
    for spent in slices:
        found.append(Column(100 * start / total, 100 * spent.total / total, start, spent))
        start += spent.total
    return found


def time_ticks(seconds: float) -> list[Tick]:
    if seconds <= 0:
        return []
    power = 10 ** math.floor(math.log10(seconds / _MOST_TICKS))
    step = next(power * each for each in (1, 2, 5, 10) if power * each * _MOST_TICKS >= seconds)
    times = [step * index for index in range(int(seconds / step) + 1)]
    return [Tick(100 * time / seconds, format_round_seconds(time)) for time in times]


def bandwidth(sizes: Sequence[MessageSize]) -> Bandwidth:
    """Both axes are logarithmic."""
    if not sizes:
        return Bandwidth({}, [], [])
    xs = [math.log2(size.bytes / size.messages) for size in sizes]
    ys = [math.log10(size.bytes_per_second) for size in sizes]
    x_axis, y_axis = _axis(xs), _axis(ys)
    costliest_first = sorted(sizes, key=lambda size: -size.seconds)
    series: dict[str, list[Point]] = {size.kind: [] for size in costliest_first}
    for size, x, y in zip(sizes, xs, ys):
        series[size.kind].append(Point(_at(x, x_axis), 100 - _at(y, y_axis), size))
    return Bandwidth(
        series,
        [Tick(_at(power, x_axis), format_size(1 << power)) for power in x_axis],
        [Tick(100 - _at(power, y_axis), _round_rate(power)) for power in y_axis],
    )


def _axis(values: Sequence[float]) -> range:
    """Whole numbers at equal steps, from below the least to above the greatest."""
    low = math.floor(min(values))
    span = max(1, math.ceil(max(values)) - low)
    step = math.ceil(span / (_MOST_TICKS - 1))
    return range(low, low + span + step, step)


def _at(value: float, axis: range) -> float:
    return 100 * (value - axis[0]) / (axis[-1] - axis[0])


def _round_rate(power: int) -> str:
    prefix = min(max(power // 3, 0), 4)
    return f"{10.0 ** (power - 3 * prefix):g} {('', 'k', 'M', 'G', 'T')[prefix]}B/s"
