"""Collectives on values, and what keeps the ranks' models alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hpcdl.keras import saving
from hpcdl.keras.library import BACKEND, KERAS_3, backend, framework, keras, value_of
from hpcdl.keras.optimizer import DistributedOptimizer, distribution_of
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.ops.collectives import reduce_op
from hpcdl.runtime.ops.objects import allgather_object
from hpcdl.runtime.ops.operations import Average
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.runtime.training import consistency
from hpcdl.runtime.training.gradients import is_variable, name_of

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "check_consistency",
    "load_model",
    "reducescatter",
]


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Reduces a tensor, an array or a number, and returns a tensor of the back end."""
    return framework.allreduce(
        backend.to_tensor(value),
        name=name,
        op=reduce_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenates all ranks' values along the first dimension, which may differ."""
    return framework.allgather(backend.to_tensor(value), name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the value of `root_rank`."""
    return framework.broadcast(backend.to_tensor(value), root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduces, and returns this rank's share of the rows."""
    return framework.reducescatter(backend.to_tensor(value), name=name, op=op)


def broadcast_global_variables(root_rank: int) -> Any:
    """For tf-keras in a `tf.compat.v1` graph. Elsewhere, use the callback."""
    if BACKEND != "tensorflow":
        raise RuntimeError("torch has no global variables; use BroadcastGlobalVariablesCallback")
    broadcasting = framework.broadcast_global_variables(root_rank)
    return backend.run_in_keras_session(broadcasting)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and wraps its optimizer with the state and the options that it was saved with.

    `legacy_opts` is accepted for Horovod's sake: the file says which optimizer it has.
    """
    known = {each.__name__: each for each in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and distribution_of(optimizer) is None:
        nest = (optimizer, getattr(optimizer, "inner_optimizer", optimizer))
        names = (each.get_config().get("name", "") for each in nest)
        options = {key: value for name in names for key, value in saving.options_in(name).items()}
        local = options.pop("local", None)
        model.optimizer = DistributedOptimizer(optimizer, compression=compression, **options)
        if local is not None:
            model.optimizer._distribution.restore_local(model.trainable_weights, *local)
    return model


def check_consistency(model: Any) -> None:
    """Raises `DriftError` on all ranks if trainable weights or optimizer state differ."""
    distribution = distribution_of(getattr(model, "optimizer", None))
    process_set = distribution.reducer.process_set if distribution else global_process_set
    variables = shared_variables(model, model.trainable_weights)
    consistency.check([(name_of(each), each) for each in variables], value_of, process_set)


def shared_variables(model: Any, weights: list[Any], local: Iterable[Any] = ()) -> list[Any]:
    """These weights and the optimizers' variables, without those that belong to one rank."""
    key, variables = backend.Reducer().key, list(weights)
    keys = set(map(key, local))
    for optimizer in _optimizers_of(model):
        state = optimizer.variables
        variables += state() if callable(state) else state
        if distribution := distribution_of(optimizer):
            keys |= distribution.reducer.local_keys()
        keys |= set(map(key, _slots(optimizer, [each for each in weights if key(each) in keys])))
    return [each for each in variables if is_variable(each) and key(each) not in keys]


def _optimizers_of(model: Any) -> list[Any]:
    """The compiled one, and distributed ones that the model keeps as attributes, as a GAN does."""
    compiled = getattr(model, "optimizer", None)
    found = {id(compiled): compiled} if hasattr(compiled, "variables") else {}
    for _, value in sorted(vars(model).items()):
        if distribution_of(value) is not None:
            found[id(value)] = value
    return list(found.values())


def weights_so_far(model: Any) -> list[Any]:
    try:
        return list(model.weights)
    except ValueError:  # tf-keras lists none while a model inside has yet to be built
        layers = model._flatten_layers()
        return [w for each in layers for w in each._trainable_weights + each._non_trainable_weights]


def is_built(optimizer: Any) -> bool:
    stepping = _stepping(optimizer)
    if hasattr(stepping, "get_slot"):  # a legacy one
        return bool(stepping.weights)
    return bool(stepping.built if KERAS_3 else getattr(stepping, "_built", False))


def build(optimizer: Any, weights: list[Any]) -> None:
    stepping = _stepping(optimizer)
    (getattr(stepping, "_create_all_weights", None) or stepping.build)(weights)


def build_optimizers_alike(model: Any) -> None:
    """Where one rank has loaded an optimizer's state, the others create its variables too."""
    optimizers, weights = _optimizers_of(model), weights_so_far(model)
    own = [_built_on(each, weights) if is_built(each) else None for each in optimizers]
    for optimizer, places, everyone in zip(optimizers, own, zip(*allgather_object(own))):
        most = max((each for each in everyone if each is not None), key=len, default=None)
        if most is not None and places != most:
            build(optimizer, [weights[at] for at in most])


def _stepping(optimizer: Any) -> Any:
    """The loss scaler of tf-keras has no state to build."""
    return optimizer if KERAS_3 else getattr(optimizer, "inner_optimizer", optimizer)


def _built_on(optimizer: Any, weights: list[Any]) -> list[int]:
    """The places of its weights, in its own order."""
    stepping = _stepping(optimizer)
    if KERAS_3:
        own: list[Any] = list(map(id, weights))
        keys = map(id, stepping._trainable_variables)
    else:
        own = [getattr(each, "_unique_id", None) for each in weights]
        keys = stepping._slots if hasattr(stepping, "get_slot") else stepping._index_dict
    places = {key: at for at, key in enumerate(own)}
    return [places[key] for key in keys if key in places]


def _slots(optimizer: Any, weights: list[Any]) -> list[Any]:
    """The optimizer's state for these weights, such as their momenta."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "get_slot"):  # a legacy one
        return [optimizer.get_slot(w, name) for w in weights for name in optimizer.get_slot_names()]
    # The others keep each kind of state in a list, in the order of the weights.
    index = getattr(optimizer, "_trainable_variables_indices", None) or getattr(
        optimizer, "_index_dict", {}
    )
    places = [index[key] for w in weights if index and (key := optimizer._var_key(w)) in index]
    lists = [
        value
        for name, value in (vars(optimizer).items() if places else ())
        if isinstance(value, list) and len(value) == len(index) and name != "_variables"
    ]
    return [each[at] for each in lists for at in places if is_variable(each[at])]
