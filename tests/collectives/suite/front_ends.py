"""Puts each framework's tensors behind one interface, so that one suite tests them all."""

import numpy as np

_PLAIN = ["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64"]
_COMPLEX = ["complex64", "complex128"]
_WIDE_UNSIGNED = ["uint16", "uint32", "uint64"]


class NumPy:
    in_place = True

    def __init__(self):
        import hpcdl

        self.api = hpcdl
        self.dtypes = [*_PLAIN, *_COMPLEX, *_WIDE_UNSIGNED, np.dtype(np.longdouble).name]

    def tensor(self, values, dtype):
        return np.array(values, dtype, order="C")

    def strided(self, values, dtype):
        """Tensors with these values that the core cannot read as they lie."""
        plain = self.tensor(values, dtype)
        unaligned = np.ndarray(plain.shape, dtype, bytearray(plain.nbytes + 1), offset=1)
        unaligned[...] = plain
        return [
            plain.copy(order="F"),
            plain.repeat(2, axis=-1)[..., ::2],
            plain[::-1].copy()[::-1],
            plain.astype(plain.dtype.newbyteorder()),
            unaligned,
        ]

    def values(self, tensor):
        assert isinstance(tensor, np.ndarray), type(tensor)
        return tensor

    def dtype(self, tensor):
        return tensor.dtype.name


class Torch:
    in_place = True

    def __init__(self):
        import torch

        import hpcdl.torch

        self.api, self._torch = hpcdl.torch, torch
        known = [*_PLAIN, *_COMPLEX, *_WIDE_UNSIGNED, "bfloat16"]
        self.dtypes = [name for name in known if hasattr(torch, name)]

    def tensor(self, values, dtype):
        array = np.array(values, "float32" if dtype == "bfloat16" else dtype, order="C")
        return self._torch.from_numpy(array).to(getattr(self._torch, dtype))

    def strided(self, values, dtype):
        return [
            self.tensor(values.T, dtype).permute(*reversed(range(values.ndim))),
            self.tensor(values.repeat(2, axis=-1), dtype)[..., ::2],
            self.tensor(np.conj(values), dtype).conj(),
        ]

    def values(self, tensor):
        tensor = tensor.detach().resolve_conj()
        return (tensor.float() if tensor.dtype == self._torch.bfloat16 else tensor).numpy()

    def dtype(self, tensor):
        return str(tensor.dtype).removeprefix("torch.")


FRONT_ENDS = {"numpy": NumPy, "torch": Torch}
