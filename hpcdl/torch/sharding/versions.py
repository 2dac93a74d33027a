"""Numbers by which ranks know that their shards belong to one state."""

from __future__ import annotations

import hashlib
from typing import Any

from torch import Tensor

from hpcdl.torch.reduction.identity import sample_of
from hpcdl.torch.state_dicts import find_each


def version_after(version: int, *event: object) -> int:
    digest = hashlib.blake2b(repr((version, event)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def version_of_loaded(entries: dict[str, Any]) -> int:
    """Ranks that load the same state get the same, whatever they had before."""
    return version_after(sample_of(find_each(entries, Tensor)), sorted(entries)) if entries else 0
