"""Chooses the chunk and bucket sizes for this machine, and writes them as a site profile."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from hpcdl.bench import launchers
from hpcdl.bench.estimates import format_change, paired_ratio
from hpcdl.bench.job import job_folder
from hpcdl.bench.request import Request
from hpcdl.bench.results import Results
from hpcdl.bench.worker.plan import CHUNK_BYTES, FUSION_BYTES
from hpcdl.cluster.sites.schema import FORMAT_VERSION
from hpcdl.common import settings
from hpcdl.common.units import format_size

_CANDIDATES = {
    CHUNK_BYTES: [kib << 10 for kib in (64, 128, 256, 512, 1024)],
    FUSION_BYTES: [kib << 10 for kib in (256, 1024, 4096, 16384, 65536)],
}
_LEAST_GAIN = 1.02
_CHANCE_OF_LUCK = 0.05  # That any of a setting's candidates wins as often by chance


def tune(request: Request, on_progress: Callable[[str], None]) -> Results:
    """Returns what `--json` prints."""
    request.require_framework()
    defaults = {each.variables[0]: each.default for each in settings.ALL}
    candidates = {
        name: list(dict.fromkeys([int(defaults[name]), *values]))
        for name, values in _CANDIDATES.items()
        if (request.sizes_bytes if name == CHUNK_BYTES else request.models)
    }
    plan = replace(request.plan(["hpcdl"]), program="studies.tuning", candidates=candidates)
    with job_folder(shared=bool(request.hosts)) as links:
        records = launchers.for_hpcdl(request, links).measure(plan, on_progress)
    found = {}
    for name, values in candidates.items():
        cases = {each["case"]: each["trials"] for each in records if each["variable"] == name}
        found[name] = {"cases": list(cases), **choose(values, list(cases.values()))}
    return {"ranks": request.ranks, "hosts": list(request.hosts), "tuning": found}


def choose(values: Sequence[int], cases: Sequence[Mapping[str, Sequence[float]]]) -> Results:
    """The first value is the default. Each case has every value's seconds in each pass."""
    passes = {
        value: list(map(statistics.geometric_mean, zip(*(case[str(value)] for case in cases))))
        for value in values
    }
    default, *others = values
    rows: list[Results] = []
    for value in sorted(others):
        speedup = paired_ratio(passes[default], passes[value])
        wins = sum(own < usual for own, usual in zip(passes[value], passes[default]))
        is_real = _is_beyond_luck(wins, len(passes[value]), len(others))
        is_clear = is_real and speedup["value"] >= _LEAST_GAIN
        rows.append({"value": value, "speedup": speedup, "wins": wins, "clear": is_clear})
    clear = {row["value"]: row["speedup"]["value"] for row in rows if row["clear"]}
    return {
        "default": default,
        "chosen": max(clear, key=clear.__getitem__, default=default),
        "passes": len(passes[default]),
        "candidates": rows,
    }


def _is_beyond_luck(wins: int, passes: int, candidates: int) -> bool:
    chance = sum(math.comb(passes, each) for each in range(wins, passes + 1)) / (1 << passes)
    return chance * candidates <= _CHANCE_OF_LUCK


def profile_lines(results: Results) -> Iterator[str]:
    """TOML, with the evidence in comments."""
    hosts = f", across {', '.join(results['hosts'])}" if results["hosts"] else ""
    yield f"# From hpcdl bench --tune on {results['ranks']} ranks{hosts}."
    yield f"format = {FORMAT_VERSION}\n\n[variables]"
    for name, found in results["tuning"].items():
        cases = (
            f"allreduce of {format_size(case)}" if isinstance(case, int) else f"{case} step"
            for case in found["cases"]
        )
        yield f"# Timed: {', '.join(cases)}."
        default = format_size(found["default"]) if found["default"] else "0 (chosen by the route)"
        yield f"# Gain over the default, {default}, with its 90% interval:"
        for row in found["candidates"]:
            wins = f"faster in {row['wins']} of {found['passes']} passes"
            yield f"# {format_size(row['value']):>9}  {format_change(row['speedup'])}, {wins}"
        if not _is_beyond_luck(found["passes"], found["passes"], len(found["candidates"])):
            yield f"# {found['passes']} passes are too few to prove a gain, so the default stays."
        elif found["chosen"] == found["default"]:
            yield "# No gain stands out from the noise, so the default stays."
        yield f"{name} = {found['chosen']}\n"
