"""Which Keras the program uses, and hpcdl's front end for the framework under it."""

from __future__ import annotations

import importlib
import os
from typing import Any

# The switch by which TensorFlow itself decides what `tf.keras` is.
_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")

keras: Any = importlib.import_module("tf_keras" if _LEGACY else "keras")
KERAS_3 = hasattr(keras, "ops")
BACKEND: str = keras.backend.backend()

if BACKEND not in ("tensorflow", "torch"):
    raise ImportError(
        f"hpcdl.keras does not support Keras's {BACKEND} back end; "
        "set KERAS_BACKEND to tensorflow or torch"
    )
framework: Any = importlib.import_module(f"hpcdl.{BACKEND}")
backend: Any = importlib.import_module(f"hpcdl.keras.backends.{BACKEND}")


def value_of(variable: Any) -> Any:
    """As an array, also in a `tf.compat.v1` graph."""
    return variable.numpy() if KERAS_3 else keras.backend.get_value(variable)


def multiply(variable: Any, factor: float) -> None:
    if KERAS_3:
        variable.assign(variable * factor)
    else:
        keras.backend.set_value(variable, value_of(variable) * factor)
