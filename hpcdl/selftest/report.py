"""The results as text, and the verdict."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from hpcdl.common.units import format_seconds
from hpcdl.common.wording import counted, first_few
from hpcdl.selftest.jobs import Result

JSON_FORMAT = 1

_NAMES = {"mpi": "bare MPI", "nccl": "torch's NCCL", "gloo": "torch's Gloo"}
_NAMES["hpcdl_backend"] = "the hpcdl backend"
_FAILURES_SHOWN, _LINES_SHOWN = 3, 60


def lines_of(result: Result) -> Iterator[str]:
    where = [counted(result.ranks, "rank")] if result.ranks else []
    where += ["sharing a GPU"] * result.shares_gpu + [f"over {result.route}"] * (
        result.route not in ("", "one rank")
    )
    ran = [counted(len(result.passed), "check") + " passed", f"{result.seconds:g} s"]
    details = [result.reason] * bool(result.reason) + ran * bool(result.seconds)
    state = result.state.upper() if result.state == "failed" else result.state
    yield f"{state:8}{result.stage:12}{', '.join(where) + ': ' * bool(where)}{'; '.join(details)}"
    yield from (f"    {line}" for line in _details(result))


def _details(result: Result) -> Iterator[str]:
    for name, value in result.facts.items():
        if name != "seconds":
            yield f"{name}: {value}"
    for name, seconds in result.facts.get("seconds", {}).items():
        own = seconds["hpcdl"]
        peers = (
            f"{_NAMES.get(peer, peer.replace('_', ' '))} takes {time / own:.2f}x"
            for peer, time in sorted(seconds.items())
            if peer != "hpcdl"
        )
        yield f"{name}: {format_seconds(own)}; {', '.join(peers)}"
    if result.shares_gpu and "seconds" in result.facts:
        yield "The ranks take turns on one GPU, so the steps are no measure of communication."
    for failure in result.failures[:_FAILURES_SHOWN]:
        yield f"{failure['case']} failed on rank {failure['rank']} on {failure['host']}:"
        yield from textwrap.indent(failure["error"], "    ").splitlines()
    if rest := result.failures[_FAILURES_SHOWN:]:
        yield f"Also failed: {first_few([failure['case'] for failure in rest])}"
    if result.output:
        yield "The job's last lines:"
        yield from (f"    {line}" for line in result.output[-_LINES_SHOWN:])


def verdict(results: Sequence[Result]) -> tuple[bool, str]:
    failed = list(dict.fromkeys(each.stage for each in results if each.state == "failed"))
    if "control" in failed:
        advice = "Control's data goes through torch alone, so suspect the machine."
        return False, f"FAILED: {', '.join(failed)}. {advice}"
    if failed:
        return False, f"FAILED: {', '.join(failed)}."
    checks = sum(len(each.passed) for each in results if each.stage != "versions")
    if not checks:
        return False, "FAILED: everything was skipped."
    routes = (each.route for each in results if each.state == "skipped" and each.route)
    untested = " or ".join(dict.fromkeys(routes))
    return True, f"Passed {counted(checks, 'check')}." + f" Nothing ran over {untested}." * bool(
        untested
    )
