"""Checks that all ranks still hold the same model."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.runtime.training import consistency


def check_consistency(model: Any, *, process_set: ProcessSet = global_process_set) -> None:
    """Raises `DriftError` on all members if a parameter differs.

    `model` is a block, of which only what is trained counts, or a dictionary or list of parameters
    or arrays.
    """
    if isinstance(model, mx.gluon.Block):
        parameters = model.collect_params().items()
        model = {name: each for name, each in parameters if each.grad_req != "null"}
    elif isinstance(model, mx.gluon.ParameterDict):
        model = dict(model.items())
    consistency.check(consistency.with_names(model), _array_of, process_set)


def _array_of(value: Any) -> Any:
    if isinstance(value, mx.gluon.Parameter):
        if value._deferred_init:
            return "not initialised yet"
        value = value.list_data()[0]
    return value.asnumpy()
