"""Host lists and hostfiles, and which rank goes where."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

_ENTRY = re.compile(
    r"(?P<name>\w[\w.-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>[0-9]+))?"
    r"(?:\s+max[-_]slots\s*=\s*[0-9]+)?",  # Open MPI's limit on oversubscription
    re.IGNORECASE,
)


def parse_host_list(text: str, default_slots: int | None = None) -> dict[str, int]:
    """The slots of each host in `a:4,b:4`. Those of a repeated host add up."""
    entries = [("the host list", entry) for entry in text.split(",")]
    return _not_empty(_add_up(entries, default_slots), "the host list")


def parse_discovered(output: str, default_slots: int) -> dict[str, int]:
    """A host that is repeated counts once."""
    slots: dict[str, int] = {}
    for line in output.splitlines():
        entry = ("the discovery script", line.partition("#")[0])
        for host, count in _add_up([entry], default_slots).items():
            if slots.setdefault(host, count) != count:
                raise ValueError(
                    f"the discovery script lists {host} twice, as {host}:{slots[host]} and "
                    f"{host}:{count}; print one line for each host"
                )
    return slots


def read_hostfile(path: Path, default_slots: int | None = None) -> dict[str, int]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the hostfile {path} is not UTF-8 text; save it as UTF-8") from None
    entries = [(f"{path}, line {n}", line.partition("#")[0]) for n, line in enumerate(lines, 1)]
    return _not_empty(_add_up(entries, default_slots), f"the hostfile {path}")


def _add_up(entries: list[tuple[str, str]], default_slots: int | None) -> dict[str, int]:
    slots: Counter[str] = Counter()
    for where, entry in entries:
        match = _ENTRY.fullmatch(entry.strip())
        if match and (count := match["slots"] or default_slots):
            slots[match["name"]] += int(count)
        elif entry.strip():
            cure = "; add them, or give --slots-per-host" if match else ""
            raise ValueError(
                f"{where}: {entry.strip()!r} is not a host with its slots, "
                f"such as 'node1:4' or 'node1 slots=4'{cure}"
            )
    return dict(slots)


def _not_empty(slots: dict[str, int], source: str) -> dict[str, int]:
    if not any(slots.values()):
        raise ValueError(f"{source} has no host with a slot")
    return slots


def place_ranks(slots: Mapping[str, int], ranks: int | None) -> list[str]:
    """Each rank's host. Ranks fill the hosts in order; by default, all their slots."""
    available = sum(slots.values())
    if ranks is None:
        ranks = available
    if not 1 <= ranks <= available:
        raise ValueError(f"cannot start {ranks} ranks: the hosts have {available} slots")
    hosts: list[str] = []
    for host, count in slots.items():
        hosts += [host] * min(count, ranks - len(hosts))
    return hosts


def is_this_machine(host: str) -> bool:
    """Asks no name server, which can take long to answer on a compute node."""
    try:
        address = ipaddress.IPv4Address(host)
    except ValueError:
        name, own = host.lower(), socket.gethostname().lower()
        return name in ("localhost", own, own.partition(".")[0]) or name.partition(".")[0] == own
    with socket.socket() as probe:
        try:
            probe.bind((str(address), 0))  # Works only for an address of this machine.
        except OSError:
            return False
    return True
