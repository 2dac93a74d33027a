"""What `compression=` takes."""

from __future__ import annotations

from typing import Any


class Compressor:
    """Any object with these two methods will do."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns what to reduce, and a context for `decompress`."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Returns the reduced tensor in its original form."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
