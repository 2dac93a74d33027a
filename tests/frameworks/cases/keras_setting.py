"""A small model, and `fit` on this rank's rows or on all of them."""

import numpy as np
from common import BATCH, close, normal, own
from harness import SIZE

import hpcdl.keras as hvd
from hpcdl.keras.library import keras

STEPS = 4
INPUTS, TARGETS = normal(STEPS * BATCH * SIZE, 3), normal(STEPS * BATCH * SIZE, 2, seed=1)
TOKENS = np.random.default_rng(0).integers(0, 4, len(INPUTS))
optimizers = keras.optimizers


def make_model(seed=0, built=True, first=(), **options):
    def dense(units, number):
        start = keras.initializers.RandomNormal(stddev=0.5, seed=10 * seed + number)
        return keras.layers.Dense(units, "tanh", kernel_initializer=start, **options)

    inputs = [keras.Input((3,))] if built else []
    return keras.Sequential([*inputs, *first, dense(4, 1), dense(2, 2)])


def fit_on_own_rows(model, optimizer=None, inputs=INPUTS, batch=BATCH, compile=None, **options):
    if optimizer is not None:
        model.compile(optimizer, "mse", **(compile or {}))
    options = {"shuffle": False, "verbose": 0, **options}
    return model.fit(own(inputs), own(TARGETS), batch_size=batch, **options)


def fit_alone(model, optimizer, inputs=INPUTS, **options):
    model.compile(optimizer, "mse", run_eagerly=True)  # for so few steps, faster than tracing
    options = {"shuffle": False, "verbose": 0, **options}
    return model.fit(inputs, TARGETS, batch_size=BATCH * SIZE, **options)


def values(variables):
    return [np.asarray(each.numpy()) for each in variables]


def check_equal(model, reference, tolerance=2e-5):
    close(values(model.weights), values(reference.weights), tolerance)
    hvd.check_consistency(model)


def check_fit(make_optimizer, wrap=hvd.DistributedOptimizer, make=make_model, **options):
    model, reference = make(), make()
    fit_on_own_rows(model, wrap(make_optimizer()), **options)
    fit_alone(reference, make_optimizer(), options.get("inputs", INPUTS))
    check_equal(model, reference)
    return model
