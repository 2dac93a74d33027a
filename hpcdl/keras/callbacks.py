"""Callbacks for `fit` on several ranks. `device` is accepted for Horovod's sake."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import numpy as np

from hpcdl.keras.functions import shared_variables
from hpcdl.keras.library import backend, keras, multiply, value_of
from hpcdl.runtime import control
from hpcdl.runtime.lifecycle import rank, size
from hpcdl.runtime.objects import allgather_object

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives all ranks the root's weights and optimizer state, once, before the first step."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = list(local_variables or ())
        self._weights_sent: int | None = None
        self._world: control.World | None = None

    def register_local_var(self, var: Any) -> None:
        """Exempts a variable from the broadcast."""
        self._local.append(var)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        world, self._world = self._world, control.world()
        if world is not None and world != self._world:
            self.broadcast_done = False  # or a rank that is new would broadcast alone
        if self.broadcast_done or size() == 1:
            self.broadcast_done = True
            return
        # A rank that has loaded a checkpoint has variables which the others have yet to create.
        counts = allgather_object(len(self._variables()) if self.model.built else None)
        if None in counts or len(set(counts)) > 1:
            backend.once_built(self.model, self._broadcast_if_complete)
        else:
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self.broadcast_done and self._weights_sent != len(self.model.weights):
            self._broadcast()
        self.broadcast_done = True

    def _variables(self) -> list[Any]:
        # Not model.variables, which has the seeds by which the ranks' dropout differs.
        return shared_variables(self.model, self.model.weights, self._local)

    def _broadcast_if_complete(self) -> None:
        """Otherwise it has to follow the first step, which creates what some ranks still lack."""
        if len(set(allgather_object(len(self._variables())))) == 1:
            self._broadcast()

    def _broadcast(self) -> None:
        backend.broadcast_variables(self._variables(), self.root_rank)
        self._weights_sent = len(self.model.weights)


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages an epoch's logs over the ranks, for the callbacks that come after it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        arrays = {key: np.asarray(value) for key, value in logs.items()}
        numbers = {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}
        everyone = allgather_object(numbers, "metrics")
        # Also those of other ranks: where one rank validates, all must stop early together.
        for key in sorted({key for theirs in everyone for key in theirs}):
            mean = np.mean([theirs[key] for theirs in everyone if key in theirs], 0, np.float64)
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """From `start_epoch` until `end_epoch`, sets the rate to initial_lr * multiplier(epoch).

    A number m stands for m ** (epoch - start_epoch). Without `staircase`, the epoch has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not self.staircase:
            self._steps()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps()))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _steps(self) -> int:
        steps: int | None = self.steps_per_epoch or self.params.get("steps")
        if not steps and self.params.get("samples"):  # arrays in a tf.compat.v1 graph
            steps = -(-self.params["samples"] // self.params["batch_size"])
        if not steps:
            raise ValueError(
                f"fit does not know the length of an epoch; give {type(self).__name__} "
                "steps_per_epoch"
            )
        return steps

    def _rate(self) -> float:
        return float(value_of(self.model.optimizer.learning_rate))

    def _set_rate(self, rate: float) -> None:
        before = self._rate()
        self.model.optimizer.learning_rate = rate
        ratio = self._rate() / before if before else 1
        if self.momentum_correction and ratio != 1:
            # Keras's velocity includes the rate. The momentum itself is a constant of the graph.
            for velocity in _velocities(self.model):
                multiply(velocity, ratio)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate batch by batch from initial_lr / size() to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min(1, (epoch + 1 / self._steps()) / warmup_epochs)
            return (1 + (size() - 1) * progress) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's `ModelCheckpoint` of the best model only. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the suffix
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath of BestModelCheckpoint before fit")
        super().on_train_begin(logs)


def _velocities(model: Any) -> list[Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if not hasattr(optimizer, "momentum"):
        return []
    if hasattr(optimizer, "get_slot"):  # a legacy one
        has_slots = "momentum" in optimizer.get_slot_names()
        return [
            optimizer.get_slot(each, "momentum") for each in model.trainable_weights if has_slots
        ]
    velocities = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", []))
    return [velocity for velocity in velocities if velocity is not None]
