"""Joins the ranks' records into the results, and works out the ratios."""

from __future__ import annotations

from typing import Any

from hpcdl.bench.estimates import paired_ratio, step_overheads, time_over_ddp
from hpcdl.bench.request import GPU_PEERS, PEERS, Request
from hpcdl.bench.worker.plan import (
    BACKEND,
    BARRIER,
    COLLECTIVES,
    COPY,
    FLOAT32_BYTES,
    NO_COMMUNICATION,
    SHARDED,
    SUMS,
    TIMELINE,
    ZERO,
    input_elements,
)
from hpcdl.bench.worker.records import Record

Results = dict[str, Any]


def join_records(
    request: Request, own: list[Record], horovod: list[Record], absent: dict[str, str]
) -> Results:
    """A part that was not measured is empty or None."""

    def first(kind: str, field: str) -> Any:
        return next((record[field] for record in _of_kind(kind, own)), None)

    return {
        "versions": {r["library"]: r["version"] for r in _of_kind("version", own + horovod)},
        "absent": absent | {r["peer"]: r["reason"] for r in _of_kind("absent", own)},
        "allreduce": _rows("bytes", _of_kind("allreduce", own), _of_kind("allreduce", horovod)),
        "steps": _rows("model", _of_kind("step", own), _of_kind("step", horovod)),
        "step_memory": _step_memory(_of_kind("step_memory", own)),
        "sharding": list(map(_sharding, _of_kind("sharding", own))),
        "shard_memory": _shard_memory(_of_kind("shard_memory", own)),
        "collectives": [
            _collective(record, request)
            for kind in COLLECTIVES
            for record in _of_kind("collective", own)
            if record["collective"] == kind
        ],
        "reductions": list(map(_reduction, _of_kind("reductions", own))),
        "link": _link(_of_kind("link", own)),
        "timeline": next(map(_timeline, _of_kind("timeline", own)), None),
        "waiting": _waiting(_of_kind("waiting", own + horovod)),
        "startup": first("startup", "seconds"),
        "growth": list(map(_growth, _of_kind("growth", own))),
        "memory_over_names": first("names", "samples"),
        "scale": _scale(_of_kind("scale", own)),
        "gpu": first("gpu", "facts"),
        "memory": first("memory", "usage"),
    }


def _rows(case_name: str, own: list[Record], horovod: list[Record]) -> list[Results]:
    horovod_timings = {record["case"]: record["timings"] for record in horovod}
    rows = []
    for record in own:
        timings = dict(record["timings"])
        for name, timing in horovod_timings.get(record["case"], {}).items():
            # Horovod has another torch and ran at another time, so its baselines stay apart.
            timings[f"horovod_{name}" if name in (COPY, NO_COMMUNICATION) else name] = timing
        peers = [peer for each in (*PEERS.values(), GPU_PEERS) for peer in each]
        row = {case_name: record["case"], "timings": timings}
        row["speedup"] = _ratios(timings, peers, "hpcdl")
        if BACKEND in timings:
            row["backend_speedup"] = _ratios(timings, ["gloo"], BACKEND)
        if BARRIER in timings:
            row["overhead"] = step_overheads(timings)
            row["time_over_ddp"] = time_over_ddp(timings)
        rows.append(row)
    return rows


def _ratios(timings: Results, names: list[str], base: str) -> dict[str, float]:
    present = (name for name in names if name in timings and name != base)
    return {name: timings[name]["seconds"] / timings[base]["seconds"] for name in present}


def _collective(record: Record, request: Request) -> Results:
    kind, timings = record["collective"], record["timings"]
    row = {"collective": kind, "bytes": record["case"], "timings": timings}
    if "mpi4py" in timings:
        row["ratio"] = paired_ratio(timings["mpi4py"]["trials"], timings["hpcdl"]["trials"])
    if rate := request.link_bits_per_second:
        least = least_link_bytes(kind, record["case"], request.ranks, len(request.hosts))
        row["link_share"] = 8 * least / rate / timings["hpcdl"]["seconds"]
    return row


def least_link_bytes(kind: str, size_bytes: int, ranks: int, nodes: int) -> float:
    """What the busiest node must send, or receive, whatever the algorithm."""
    elsewhere = (nodes - 1) / nodes
    inputs = {
        "allreduce": 2 * elsewhere,
        "broadcast": 1,
        "allgather": ranks * elsewhere,
        "reducescatter": elsewhere,
        "alltoall": ranks / nodes * elsewhere,
    }[kind]
    return inputs * input_elements(kind, size_bytes, ranks) * FLOAT32_BYTES


def _reduction(record: Record) -> Results:
    timings = record["timings"]
    cost = _ratios(timings, list(timings), SUMS[0])
    return {"bytes": record["case"], "timings": timings, "cost": cost}


def _step_memory(records: list[Record]) -> list[Results]:
    rows: dict[str, Results] = {}
    for record in records:
        new = {
            "model": record["case"],
            "gradient_bytes": record["gradient_bytes"],
            "peak_bytes": {},
        }
        rows.setdefault(record["case"], new)["peak_bytes"][record["library"]] = record["peak_bytes"]
    return list(rows.values())


def _sharding(record: Record) -> Results:
    timings = record["timings"]
    own = timings[SHARDED]["trials"]
    others = (who for who in (NO_COMMUNICATION, "hpcdl", ZERO) if who in timings)
    ratios = {who: paired_ratio(timings[who]["trials"], own) for who in others}
    sent = record["sent_by_a_node"]
    return {"model": record["case"], "timings": timings, "ratios": ratios, "sent_by_a_node": sent}


def _shard_memory(records: list[Record]) -> list[Results]:
    rows: dict[int, Results] = {}
    for record in records:
        row = rows.setdefault(record["ranks"], {"model": record["case"], "ranks": record["ranks"]})
        for figure in ("state_bytes", "peak_bytes"):
            row.setdefault(figure, {})[record["library"]] = record[figure]
    return list(rows.values())


def _link(records: list[Record]) -> list[Results]:
    sent: dict[int, dict[str, int]] = {}
    for record in records:
        sent.setdefault(record["case"], {})[str(record["ranks_per_node"])] = record["sent_bytes"]
    return [{"bytes": size, "sent_by_a_node": counts} for size, counts in sent.items()]


def _timeline(record: Record) -> Results:
    timings = record["timings"]
    cost = paired_ratio(timings[TIMELINE]["trials"], timings["hpcdl"]["trials"])
    return {"model": record["case"], "timings": timings, "cost": cost}


def _waiting(records: list[Record]) -> Results | None:
    shares = {name: share for record in records for name, share in record["core_share"].items()}
    return {"seconds": records[0]["case"], "core_share": shares} if records else None


def _growth(record: Record) -> Results:
    figures = record["figures"]
    factor = {
        name: paired_ratio(large, small) for name, (small, large) in figures["trials"].items()
    }
    return {"work": record["case"], **figures, "factor": factor}


def _scale(records: list[Record]) -> Results | None:
    worlds = [{"ranks": record["case"], **record["counts"]} for record in records]
    return {"worlds": worlds} if worlds else None


def _of_kind(kind: str, records: list[Record]) -> list[Record]:
    return [record for record in records if record["kind"] == kind]
