"""Checks that all ranks still hold the same model."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.runtime.training import consistency


def check_consistency(
    model: Any, optimizer: Any = None, process_set: ProcessSet = global_process_set
) -> None:
    """Raises `DriftError` on all members if a variable or the optimizer's state differs.

    `model` has `trainable_variables`, or is a dictionary or list of variables.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("check_consistency() reads the values, so call it outside any graph")
    named = consistency.with_names(getattr(model, "trainable_variables", model), _name_of)
    if optimizer is not None:
        state = optimizer.variables
        named += consistency.with_names(state() if callable(state) else state, _name_of)
    consistency.check(named, lambda value: tf.convert_to_tensor(value).numpy(), process_set)


def _name_of(value: Any) -> str | None:
    return getattr(value, "path", None) or getattr(value, "name", None)
