"""Callbacks that commit during `fit`, and let it resume. Their order does not matter."""

from __future__ import annotations

import weakref
from typing import Any

from hpcdl.elastic.state import State
from hpcdl.keras.library import keras

Logs = dict[str, Any]


class _EndOfEpoch:
    """As `stop_training`, it ends the loop over batches. Unlike True, it is ours to take back."""


_END_OF_EPOCH = _EndOfEpoch()


class _Counter(keras.callbacks.Callback):
    """Its hooks may run twice: a commit runs them first, so that the counts fit the weights."""

    def __init__(self, state: State, attribute: str) -> None:
        super().__init__()
        if not hasattr(state, attribute):
            raise ValueError(
                f"{type(self).__name__} needs a state that was made with {attribute}=0"
            )
        self.state: Any = state

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # By class, to replace the callback of an earlier fit.
        _counters.setdefault(self.state, weakref.WeakValueDictionary())[type(self)] = self


_counters: weakref.WeakKeyDictionary[State, weakref.WeakValueDictionary[type, _Counter]] = (
    weakref.WeakKeyDictionary()
)


class UpdateBatchStateCallback(_Counter):
    """Keeps `state.batch` at the number of the epoch's finished batches, and runs only the rest."""

    def __init__(self, state: State) -> None:
        super().__init__(state, "batch")
        self._done_before = 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._done_before = self.state.batch
        if self._done_before and self._is_complete(self._done_before):
            self._skip_first_step()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self._done_before:
            self.state.batch = batch + 1
        elif self._is_complete(self._done_before + batch + 1):
            self.state.batch = self.params["steps"]
            self.model.stop_training = self.model.stop_training or _END_OF_EPOCH
        else:
            self.state.batch = self._done_before + batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.state.batch = 0
        if self.model.stop_training is _END_OF_EPOCH:
            self.model.stop_training = False

    def _is_complete(self, batches: int) -> bool:
        steps = self.params.get("steps")
        return bool(steps and batches >= steps)

    def _skip_first_step(self) -> None:
        """An epoch of Keras's cannot end before it has called `train_function` once."""
        model, train_function = self.model, self.model.train_function

        def skip(_: Any) -> Logs:
            model.train_function = train_function
            return {}

        model.train_function = skip


class UpdateEpochStateCallback(_Counter):
    """Adds the epochs that `fit` finishes to `state.epoch`."""

    def __init__(self, state: State) -> None:
        super().__init__(state, "epoch")
        self._done_before = 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._done_before = self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.state.epoch = self._done_before + 1


class CommitStateCallback(keras.callbacks.Callback):
    """Commits after every `batches_per_commit` batches, and at the end of each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be at least 1, not {batches_per_commit}")
        self.state, self.batches_per_commit = state, batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._batches = 0  # as on a rank that is new

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            for counter in _counters.get(self.state, {}).values():
                counter.on_train_batch_end(batch, logs)
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        for counter in _counters.get(self.state, {}).values():
            counter.on_epoch_end(epoch, logs)
        self.state.commit()
