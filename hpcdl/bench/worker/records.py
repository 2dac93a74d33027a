"""What was measured: the messages from rank 0 to `hpcdl bench`, one JSON object a line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_FILE_NAME = "records.jsonl"


def append_record(folder: Path, rank: int, kind: str, **fields: object) -> None:
    if rank == 0:
        with open(folder / _FILE_NAME, "a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


def read_records(folder: Path) -> list[Record]:
    """Those that are complete so far."""
    path = folder / _FILE_NAME
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
