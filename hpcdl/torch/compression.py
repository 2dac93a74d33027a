"""Sends floating-point tensors in 16 bits. They are still added up in float32."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from hpcdl.runtime.compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

_FLOAT16 = torch.finfo(torch.float16)
_warned: set[str] = set()


class BF16Compressor(Compressor):
    """Keeps float32's range, and 8 bits of precision."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        wide = tensor.is_floating_point() and tensor.element_size() > 2
        return tensor.bfloat16() if wide else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class FP16Compressor(Compressor):
    """Keeps 11 bits of precision, but only magnitudes from 6e-8 to 65504. Warns of others."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        if not tensor.is_floating_point() or tensor.element_size() <= 2:
            return tensor, tensor.dtype
        half = tensor.half()
        if "zero" not in _warned and half.count_nonzero() < tensor.count_nonzero():
            _warn("zero", "below 3e-8")
        if "infinity" not in _warned and _FLOAT16.max < _largest(tensor) < float("inf"):
            _warn("infinity", "above 65504")
        return half, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class Compression:
    """The values for `compression=`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def escapes_float16(tensor: Tensor, growth: int) -> bool:
    """Whether float16 would overflow on `growth` times the tensor, or blur all of it."""
    if not tensor.is_floating_point() or tensor.element_size() <= 2:
        return False
    largest = _largest(tensor)
    return 0 < largest < _FLOAT16.tiny or largest * growth > _FLOAT16.max


def _largest(tensor: Tensor) -> float:
    if tensor.numel() == 0:
        return 0
    least, most = torch.aminmax(tensor.detach())
    return max(-float(least), float(most))


def _warn(result: str, values: str) -> None:
    _warned.add(result)
    warnings.warn(
        f"Compression.fp16 turns values {values} into {result}, and this tensor has some. "
        "Compression.bf16 keeps them. This is said once.",
        RuntimeWarning,
        stacklevel=3,
    )
