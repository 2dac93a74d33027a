"""Registers cases, and turns what they return into JSON."""

import warnings

import horovod.torch as hvd
import numpy as np
import torch

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def noise(*shape, seed=0, dtype=torch.float32):
    """Differs by rank, but not by version of torch."""
    values = np.random.RandomState(100 * seed + hvd.rank()).standard_normal(shape)
    return torch.tensor(values).to(dtype)


def counting(*shape, dtype=torch.float32):
    """Small whole numbers of both signs, whose sums are exact in every dtype."""
    values = (torch.arange(int(np.prod(shape))) * (hvd.rank() + 2) + hvd.rank()) % 7 - 3
    return values.reshape(shape).to(dtype)


def raised(function, *args, **kwargs):
    """The type that a script would catch."""
    kinds = {"HorovodInternalError": hvd.HorovodInternalError}
    kinds |= {k.__name__: k for k in (NotImplementedError, ValueError, AssertionError, Exception)}
    try:
        function(*args, **kwargs)
    except Exception as error:
        kind = next(name for name, kind in kinds.items() if isinstance(error, kind))
        return f"{kind}: Mismatched" if str(error).startswith("Mismatched") else kind
    return "nothing"


def warned(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, any(each.category is DeprecationWarning for each in caught)


def plain(value):
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.is_sparse else value
        kind = f"{value.dtype} {value.layout} {list(value.shape)}"
        return {"tensor": kind, "values": dense.detach().flatten().tolist()}
    if isinstance(value, (list, tuple)):
        return {type(value).__name__: [plain(each) for each in value]}
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    return value
