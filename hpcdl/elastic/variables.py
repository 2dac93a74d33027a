"""Keeps the variables of TensorFlow or Keras as NumPy arrays."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from hpcdl.elastic.handlers import StateHandler
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.objects import broadcast_object
from hpcdl.runtime.training.gradients import name_of


class VariablesHandler(StateHandler):
    """`variables_of` lists the value's variables, in an order that is the same on all ranks."""

    def __init__(
        self, value: Any, variables_of: Callable[[Any], list[Any]], session: Any = None
    ) -> None:
        super().__init__(value)
        self._variables_of, self._session = variables_of, session
        self.save()

    def save(self) -> None:
        self._variables = self._variables_of(self.value)
        self._saved = self._read(self._variables)

    def restore(self) -> None:
        self._write(self._variables, self._saved)

    def sync(self) -> None:
        variables, is_source = self._variables_of(self.value), lifecycle.rank() == self.source
        values = self._read(variables) if is_source else None
        values = broadcast_object(values, self.source, "hpcdl.elastic.variables")
        if not is_source:
            self._write(variables, values)

    def commit_contents(self) -> Any:
        return self._saved

    def load_commit_contents(self, contents: Any) -> None:
        self._write(self._variables_of(self.value), contents)
        self.save()

    def _read(self, variables: list[Any]) -> list[Any]:
        if self._session is not None:
            return [np.array(each) for each in self._session.run(variables)]
        return [np.array(each.numpy()) for each in variables]

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        if len(variables) != len(values):
            raise ValueError(
                f"the committed state has {len(values)} variables where this rank has "
                f"{len(variables)}; create all variables before the state"
            )
        for variable, value in zip(variables, values):
            if variable.shape != value.shape:
                raise ValueError(
                    f"{name_of(variable)} has the shape {tuple(variable.shape)}, and in the "
                    f"committed state {value.shape}"
                )
        if self._session is None:
            for variable, value in zip(variables, values):
                variable.assign(value.copy())  # a framework may keep the memory that it is given
            return
        # Through the initializers, since a monitored session's graph takes no new operations.
        feeds = {each.initializer.inputs[1]: value for each, value in zip(variables, values)}
        self._session.run([each.initializer for each in variables], feeds)
