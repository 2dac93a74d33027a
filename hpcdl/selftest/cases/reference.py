"""What one process computes from all ranks' data, with NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

_UFUNCS: dict[str, np.ufunc] = {
    "Sum": np.add,
    "Min": np.minimum,
    "Max": np.maximum,
    "Product": np.multiply,
}


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def ops_for(dtype: str) -> list[str]:
    if dtype == "bool":
        return ["Sum", "Min", "Max", "Product"]
    if dtype.startswith("complex"):
        return ["Sum", "Average", "Product"]
    return ["Sum", "Average", "Min", "Max", "Product"]


def sample(rank: int, shape: tuple[int, ...], dtype: str, seed: int = 0) -> Any:
    random = np.random.default_rng([rank, seed])
    if dtype == "bool":
        return np.asarray(random.integers(0, 2, shape, np.int8) > 0)
    values: Any = random.integers(0 if dtype.startswith("u") else -3, 4, shape, np.int8)
    if dtype.startswith("complex"):
        values = values + 1j * random.integers(-3, 4, shape, np.int8)
    return np.asarray(values)


def reduce(
    parts: Sequence[Any], dtype: str, op: str, prescale: float = 1, postscale: float = 1
) -> Any:
    ufunc = _UFUNCS.get(op, np.add)
    if dtype == "bool":
        return ufunc.reduce(parts, dtype=bool)
    cut: Any = np.trunc if is_integer(dtype) else np.asarray
    total = ufunc.reduce([cut(np.asarray(part) * np.float64(prescale)) for part in parts])
    result = np.asarray(cut(total * postscale / (len(parts) if op == "Average" else 1)))
    return result.astype(np.int64).astype(dtype) if is_integer(dtype) else result


def share(whole: Any, place: int, members: int) -> Any:
    """A member's rows after reducescatter."""
    return np.array_split(whole, members)[place]


def dealt(parts: Sequence[Any], splits: Any, place: int) -> Any:
    """A member's rows after alltoall, where splits[i][j] go from member i to member j."""
    return np.concatenate(
        [part[sum(row[:place]) : sum(row[: place + 1])] for part, row in zip(parts, splits)]
    )


def tolerance(dtype: str) -> float:
    """For a result that is rounded once or twice, as after scaling by 1/3."""
    return 2.0**-7 if dtype == "bfloat16" else 2 * max(float(np.finfo(dtype).eps), 2.0**-52)


def adasum(parts: Sequence[Any]) -> Any:
    """Combines neighbours, level by level. An odd one moves up as it is."""
    level = [np.asarray(part, np.float64) for part in parts]
    while len(level) > 1:
        pairs = [_adasum_of_two(a, b) for a, b in zip(level[::2], level[1::2])]
        level = pairs + level[2 * len(pairs) :]
    return level[0]


def _adasum_of_two(a: Any, b: Any) -> Any:
    dot = (a * b).sum()
    return sum((1 - dot / (2 * (x * x).sum())) * x for x in (a, b) if x.any()) + np.zeros_like(a)
