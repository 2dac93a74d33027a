"""Puts each framework's tensors behind one interface, so that one suite tests them all."""

import os
from types import SimpleNamespace

import numpy as np
from harness import RANK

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
    device = "cpu"

    def __init__(self):
        import torch

        import hpcdl.torch

        self.api, self._torch = hpcdl.torch, torch
        known = [*_PLAIN, *_COMPLEX, *_WIDE_UNSIGNED, "bfloat16"]
        self.dtypes = [name for name in known if hasattr(torch, name)]

    def tensor(self, values, dtype):
        array = np.array(values, "float32" if dtype == "bfloat16" else dtype, order="C")
        return self._torch.from_numpy(array).to(self.device, getattr(self._torch, dtype))

    def strided(self, values, dtype):
        return [
            self.tensor(values.T, dtype).permute(*reversed(range(values.ndim))),
            self.tensor(values.repeat(2, axis=-1), dtype)[..., ::2],
            self.tensor(np.conj(values), dtype).conj(),
        ]

    def values(self, tensor):
        assert str(tensor.device) == self.device, tensor.device
        tensor = tensor.detach().cpu().resolve_conj()
        return (tensor.float() if tensor.dtype == self._torch.bfloat16 else tensor).numpy()

    def dtype(self, tensor):
        return str(tensor.dtype).removeprefix("torch.")


class Cuda(Torch):
    on_gpu = True

    def __init__(self):
        super().__init__()
        self.device = f"cuda:{RANK % self._torch.cuda.device_count()}"  # for all threads
        self._torch.cuda.set_device(self.device)


class SimulatedGpu:
    in_place = True
    on_gpu = True

    def __init__(self):
        import simulated_gpu

        simulated_gpu.choose(0 if os.environ.get("TEST_SHARE_GPU") else RANK)
        self.api, self.tensor = simulated_gpu.api, simulated_gpu.array
        self.dtypes = [*_PLAIN, *_COMPLEX, *_WIDE_UNSIGNED, "bfloat16"]

    def strided(self, values, dtype):
        """There are no strides, but there are slices at odd addresses."""
        return [self.tensor(np.concatenate([values[:1], values]), dtype)[1:]]

    def values(self, tensor):
        return tensor.numpy()

    def dtype(self, tensor):
        return tensor.dtype


def _with_handles(module, operations):
    """A front end's own functions, and the forms that it lacks over the same tensors."""
    from hpcdl.runtime.ops.collectives import Collectives

    shared = Collectives(operations)
    return SimpleNamespace(**{name: getattr(shared, name) for name in dir(shared)} | vars(module))


class TensorFlow:
    in_place = False

    def __init__(self):
        import tensorflow

        import hpcdl.tensorflow
        from hpcdl.tensorflow_ops.tensors import operations

        self.api, self._tf = _with_handles(hpcdl.tensorflow, operations), tensorflow
        self.dtypes = [*_PLAIN, *_COMPLEX, *_WIDE_UNSIGNED, "bfloat16"]

    def tensor(self, values, dtype):
        return self._tf.constant(np.array(values).astype(dtype))

    def strided(self, values, dtype):
        """There are no strides, but there are variables, and slices that share a buffer."""
        doubled = self.tensor(np.concatenate([values, values]), dtype)
        return [self._tf.Variable(self.tensor(values, dtype)), doubled[len(values) :]]

    def values(self, tensor):
        assert isinstance(tensor, self._tf.Tensor), type(tensor)
        return np.asarray(tensor.numpy(), "float32" if self.dtype(tensor) == "bfloat16" else None)

    def dtype(self, tensor):
        return tensor.dtype.name


class MXNet:
    in_place = True

    def __init__(self):
        import mxnet

        import hpcdl.mxnet
        from hpcdl.mxnet.tensors import operations

        mxnet.set_np_shape(True)  # for 0-d and empty arrays
        self.api, self._mx = _with_handles(hpcdl.mxnet, operations), mxnet
        self.dtypes = [name for name in _PLAIN if name != "int16"]

    def tensor(self, values, dtype):
        array = np.array(values, dtype)
        return self._mx.np.array(array, array.dtype).as_nd_ndarray()

    def strided(self, values, dtype):
        """There are no strides, but there are sparse arrays, views and mx.np's arrays."""
        plain, doubled = self.tensor(values, dtype), np.concatenate([values, values])
        view = self.tensor(doubled, dtype)[len(values) :]
        return [plain.tostype("row_sparse"), view, plain.as_np_ndarray()]

    def values(self, tensor):
        return tensor.asnumpy()

    def dtype(self, tensor):
        return np.dtype(tensor.dtype).name


FRONT_ENDS = {"numpy": NumPy, "torch": Torch, "tensorflow": TensorFlow, "mxnet": MXNet}
FRONT_ENDS |= {"cuda": Cuda, "simulated": SimulatedGpu}
