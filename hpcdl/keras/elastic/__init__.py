"""Elastic training for Keras: `hvd.elastic`."""

from __future__ import annotations

from typing import Any

from hpcdl.elastic import HostsUpdatedInterrupt, ObjectState, State, StateLostError, retry
from hpcdl.elastic.handlers import StateHandler
from hpcdl.keras.backends import backend
from hpcdl.keras.elastic import handlers
from hpcdl.keras.elastic.callbacks import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hpcdl.runtime.training import gradients

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "StateLostError",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

run = backend.run_elastic

retry.forget_unfinished_step.append(gradients.forget_steps)


class KerasState(ObjectState):
    """A built model, its optimizer or another, and whatever else training must not lose."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(
            model=model, optimizer=handlers.built_optimizer(model, optimizer), **kwargs
        )

    def _make_handler(self, value: Any) -> StateHandler | None:
        return handlers.handler_of(value) or super()._make_handler(value)
