"""The sbatch options of a job, checked so that each value stays one option."""

from __future__ import annotations

import re

from hpcdl.cluster import time_limit
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.program import name_for
from hpcdl.cluster.request import JobRequest

# An option's long name to its value, which is None for a switch such as --exclusive.
Directives = dict[str, "str | None"]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_RESERVED = {
    "wrap": "give the command after --",
    "chdir": "the job runs in the directory that it is submitted from",
    **{name: f"use hpcdl submit --{name}" for name in ("wait", "test-only", "parsable")},
    **dict.fromkeys(("quiet", "help", "usage", "version"), "sbatch would report no job id"),
}
# sbatch accepts abbreviations. These look like one of an option above, but are not.
_NOT_ABBREVIATIONS = ("ntasks", "gpus")
_RANK_COUNTS = ("ntasks", "ntasks-per-gpu", "ntasks-per-socket", "ntasks-per-core")


def directives_for(request: JobRequest) -> Directives:
    extra = dict(map(_parse_extra, request.sbatch))
    gpu_count = _gpu_count(request.gpus_per_node)
    default_ranks = None if extra.keys() & _RANK_COUNTS else gpu_count or 1
    own = {
        "job-name": name_for(request.command) if request.job_name is None else request.job_name,
        "nodes": request.nodes,
        "ntasks-per-node": request.ntasks_per_node or default_ranks,
        "gpus-per-node": request.gpus_per_node,
        "cpus-per-task": request.cpus_per_task,
        "mem": request.mem,
        "time": request.time,
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "constraint": request.constraint,
        "output": _output_pattern(request),
    }
    for name in extra:
        _refuse_reserved(
            name, {**{flag: f"use hpcdl submit --{flag}" for flag in own}, **_RESERVED}
        )
    directives = {name: str(value) for name, value in own.items() if value is not None} | extra
    for name, value in directives.items():
        _check_value(name, value)
    return directives


def as_arguments(directives: Directives) -> list[str]:
    return [
        f"--{name}" + ("" if value is None else f"={value}") for name, value in directives.items()
    ]


def _parse_extra(option: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:=(.*))?", option, re.DOTALL)
    if not match:
        raise ClusterError(
            f"--sbatch {option!r} is not one long sbatch option; write it as in "
            "--sbatch=--exclusive or --sbatch=--mail-type=END, once for each option"
        )
    return match[1], match[2]


def _refuse_reserved(name: str, advice_by_option: dict[str, str]) -> None:
    if name in _NOT_ABBREVIATIONS:
        return
    for option, advice in advice_by_option.items():
        if option.startswith(name):
            raise ClusterError(f"--sbatch cannot pass --{option}: {advice}")


def _output_pattern(request: JobRequest) -> str:
    """Slurm reads the working directory as a part of a relative pattern."""
    pattern = "slurm-%j.out" if request.output is None else request.output
    directory = str(request.directory)
    if not pattern or pattern.startswith("/"):
        return pattern
    if "\\" in directory:
        raise ClusterError(
            f"Slurm cannot write a log under {directory}, which has a backslash in its path; "
            "give --output an absolute path elsewhere"
        )
    # A backslash in the pattern turns the symbols off.
    if "%" in directory and "\\" not in pattern:
        return f"{directory.replace('%', '%%')}/{pattern}"
    return pattern


def _gpu_count(gpus: str | None) -> int:
    if gpus is None:
        return 0
    matches = [re.fullmatch(r"(?:[\w.+-]+:)?([0-9]+)", part) for part in gpus.split(",")]
    if not all(matches):
        raise ClusterError(f"--gpus-per-node {gpus!r} is not [TYPE:]COUNT, such as 4 or a100:4")
    return sum(int(match[1]) for match in matches if match)


def _check_value(name: str, value: str | None) -> None:
    if value is None:
        return
    if not value:
        raise ClusterError(f"--{name} is empty")
    if _CONTROL_CHARACTER.search(value):
        raise ClusterError(f"--{name} {value!r} holds a line break or another control character")
    if name == "time":
        time_limit.minutes_in(value)
    if name == "mem" and not re.fullmatch(r"[0-9]+(?:[KMGT]B?)?", value, re.IGNORECASE):
        raise ClusterError(f"--mem {value!r} is not a whole number with K, M, G or T, such as 64G")
