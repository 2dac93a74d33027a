"""Serves Gloo's key-value exchange from the store's rounds."""

from __future__ import annotations

import zlib

from hpcdl.control.messages import GlooKey, Problem
from hpcdl.control.store import Store


class KeyExchange:
    """For one attempt to connect. Gloo has every rank set as many keys, before it reads them.

    Each value lists all ranks, and is nearly the same on all. So rank 0's goes first, and the
    others are compressed against it. Otherwise a round would grow with the square of the size.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._values: dict[str, tuple[bytes, bytes]] = {}
        self._problem: str | None = None

    def set(self, key: str, value: bytes) -> None:
        """Collective."""
        sample = self._gather(None if self._store.rank else GlooKey(key, value))[0].value
        compressor = zlib.compressobj(zdict=sample)
        for each in self._gather(GlooKey(key, compressor.compress(value) + compressor.flush())):
            self._values[each.key] = each.value, sample

    def get(self, key: str) -> bytes:
        compressed, sample = self._values[key]
        return zlib.decompressobj(zdict=sample).decompress(compressed)

    def conclude(self, problem: str | None) -> str | None:
        """Collective. Returns the first problem of any rank.

        A rank that fails early says so in the round that the others are in, which is their last.
        """
        if self._problem is None:
            self._exchange(Problem(problem) if problem else None)
        return self._problem

    def _gather(self, mine: GlooKey | None) -> list[GlooKey]:
        keys = self._exchange(mine)
        if self._problem:
            raise ConnectionError(self._problem)
        return keys

    def _exchange(self, mine: GlooKey | Problem | None) -> list[GlooKey]:
        entries = self._store.gather(mine)
        self._problem = next((each.text for each in entries if isinstance(each, Problem)), None)
        return [each for each in entries if isinstance(each, GlooKey)]
