"""TensorFlow and Keras through failures, against one process that trains on the same batches."""

import os
import sys

import horovod.keras as hvd
import numpy as np
from faults import die, grow, report, stumble

from hpcdl.keras.library import BACKEND, keras

RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = (RANDOM.normal(size=(3, 4, width)).astype("float32") for width in (5, 2))
STEPS = 4


def build(optimizer=None, seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((5,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.compile(optimizer or make_optimizer(), "mse", jit_compile=False)
    return model


def make_optimizer():
    return keras.optimizers.SGD(
        keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8), momentum=0.9
    )


def check(model, sizes, passes=1):
    """Each rank has one batch, which it repeats."""
    expected = build()
    for start in range(0, len(sizes), passes):
        # Weighted so that the loss is the sum of the passes' means.
        weights = sum((np.arange(3) < size) * 3 / size for size in sizes[start : start + passes])
        batch = INPUTS.reshape(12, 5), TARGETS.reshape(12, 2)
        expected.train_on_batch(*batch, sample_weight=np.repeat(weights, 4))
    for ours, theirs in zip(model.get_weights(), expected.get_weights()):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def fit(name, fault, passes=1, epochs=3):
    optimizer = hvd.DistributedOptimizer(make_optimizer(), backward_passes_per_step=passes)
    model = build(optimizer, seed=hvd.rank())
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, sizes=[])

    class Faults(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            fault(len(state.sizes), "batch")

        def on_train_batch_end(self, batch, logs=None):
            if logs:  # which an epoch with no batch left lacks
                state.sizes.append(hvd.size())

        def on_epoch_end(self, epoch, logs=None):
            fault(len(state.sizes), "epoch")

    callbacks = [
        Faults(),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def train(state):
        data = (np.tile(each[hvd.rank()], (STEPS, 1)) for each in (INPUTS, TARGETS))
        model.fit(*data, 4, epochs - state.epoch, 0, callbacks, shuffle=False)

    train(state)
    assert (state.epoch, state.batch, len(state.sizes)) == (epochs, 0, epochs * STEPS), state.sizes
    check(model, state.sizes, passes)
    report(name, state.sizes)


def tape():
    """Traced in a world of one, in which a graph would have no need to communicate."""
    import horovod.tensorflow as hvd
    import tensorflow as tf

    model, optimizer = build(), make_optimizer()
    optimizer.build(model.trainable_weights)
    state = hvd.elastic.TensorFlowState(
        model.weights, optimizer=optimizer, sizes=[], steps=tf.Variable(0)
    )

    traces = set()

    @tf.function
    def step(inputs, targets):
        state.steps.assign_add(1)
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean(tf.square(model(inputs) - targets))
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))
        rows = hvd.allreduce(tf.IndexedSlices(tf.ones([1]), tf.constant([0])))
        return tf.reduce_sum(rows.values), hvd.size_op()

    @hvd.elastic.run
    def train(state):
        while len(state.sizes) < 6:
            while len(state.sizes) == 2 and hvd.size() < 3:  # the two may arrive one by one
                state.commit()
            if len(state.sizes) == 4:
                die("tape", 0)
            mean, size = step(INPUTS[hvd.rank()], TARGETS[hvd.rank()])
            traces.add(step.experimental_get_tracing_count())
            assert abs(mean - 1) < 1e-6
            state.sizes.append(int(size))
            if len(state.sizes) == 2:
                grow(3, 3)
            state.commit()

    train(state)
    assert len(traces) == 1 and int(state.steps) == 6
    check(model, state.sizes)
    report("tape", state.sizes)


def session():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        weight = tf.compat.v1.get_variable("weight", initializer=float(hvd.rank()))
        descent = tf.compat.v1.train.GradientDescentOptimizer(1)
        optimizer = hvd.DistributedOptimizer(descent, backward_passes_per_step=4)
        step = optimizer.minimize(-weight * tf.cast(hvd.rank_op() + 1, tf.float32))
        running.run(tf.compat.v1.global_variables_initializer())
        running.graph.finalize()

        @hvd.elastic.run
        def train(state):
            while state.steps < 4:
                running.run(step)
                if state.steps == 2:  # the commit before has half of a step's passes
                    stumble("session", 1)
                state.steps += 1
                if state.steps % 2 == 0:
                    state.commit()

        train(hvd.elastic.TensorFlowState(steps=0))
        report("session", running.run(weight))


def inside_a_layer():
    import horovod.tensorflow as hvd

    norm = hvd.SyncBatchNormalization(momentum=0.5)
    norm.build((None, 1))

    @hvd.elastic.run
    def train(state):
        norm(np.full((2, 1), 8, "float32"), training=True)
        stumble("layer", 1)
        norm(np.full((2, 1), 8, "float32"), training=True)

    train(hvd.elastic.TensorFlowState(norm=norm))
    report("layer", norm.moving_mean.numpy())


def stumbles(batches, place):
    if (batches, place) in ((2, "batch"), (STEPS, "epoch"), (7, "batch")):
        stumble(f"{batches}", batches % 2)


if "TEST_NODE_EACH" in os.environ:
    os.environ["HPCDL_HOSTNAME"] = f"node-of-{os.environ['HPCDL_WORKER']}"
hvd.init()
if sys.argv[1:] == ["tape"]:
    assert BACKEND == "tensorflow"
    tape()
    session()
    inside_a_layer()
fit("accumulating", stumbles, passes=3)
fit("fit", lambda batches, place: (batches, place) == (6, "batch") and die("fit", 0))
