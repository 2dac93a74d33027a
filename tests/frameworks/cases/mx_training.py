"""MXNet's optimizer, trainer and broadcast, against one process on all the data."""

import warnings
from unittest import mock

import mxnet as mx
import numpy as np
from common import BATCH, close, normal, own
from harness import FOLDER, RANK, SIZE, raises
from mxnet import autograd, gluon, nd

import hpcdl.mxnet as hvd
from hpcdl.mxnet import tensors

STEPS = 4
IMAGES, TARGETS = normal(STEPS, BATCH * SIZE, 8, 4, 4), normal(STEPS, BATCH * SIZE, 2, seed=1)
ADAM = ("adam", {"learning_rate": 0.01, "epsilon": 1e-3, "clip_gradient": 0.5})


def make_net(seed=0):
    """Its initialisation is deferred, and oneDNN has layouts of its own for the convolution."""
    mx.random.seed(seed)
    net = gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(gluon.nn.Conv2D(16, 3, activation="tanh"), gluon.nn.Dense(2))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def train(net, trainer, steps=range(STEPS), rows=lambda whole: whole, clip=None):
    for at in steps:
        images, targets = nd.array(rows(IMAGES[at])), nd.array(rows(TARGETS[at]))
        with autograd.record():
            loss = gluon.loss.L2Loss()(net(images), targets)
        loss.backward()
        if clip is None:
            trainer.step(len(images))
        else:
            trainer.allreduce_grads()
            gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], clip)
            trainer.update(len(images))
    return [each.data().asnumpy() for each in net.collect_params().values()]


def alone(optimizer=ADAM, **options):
    net = make_net()
    return train(net, gluon.Trainer(net.collect_params(), *optimizer), **options)


def with_trainer(params, **options):
    return hvd.DistributedTrainer(params, *ADAM, **options)


def with_optimizer(params, **options):
    optimizer = hvd.DistributedOptimizer(mx.optimizer.create(ADAM[0], **ADAM[1]), **options)
    return gluon.Trainer(params, optimizer)


def case_any_size_train_from_different_seeds_then_save_load_and_resume():
    expected = alone()
    for make_trainer in (with_trainer, with_optimizer):
        net = make_net(RANK)
        hvd.broadcast_parameters(net.collect_params())
        trainer = make_trainer(net.collect_params(), gradient_predivide_factor=2)
        train(net, trainer, range(2), own)
        if RANK == 0:
            net.save_parameters(str(FOLDER / "weights"))
            trainer.save_states(str(FOLDER / "states"))

        resumed = make_net(RANK + 5)
        if RANK == 0:
            resumed.load_parameters(str(FOLDER / "weights"))
        hvd.broadcast_parameters(resumed.collect_params())
        trainer = make_trainer(resumed.collect_params())
        trainer.load_states(str(FOLDER / "states"))
        close(train(resumed, trainer, range(2, STEPS), own), expected)


def case_ranks_resume_what_one_process_has_saved():
    expected, net, path = alone(), make_net(), str(FOLDER / f"plain{RANK}")
    plain = gluon.Trainer(net.collect_params(), *ADAM)
    train(net, plain, range(2))
    plain.save_states(path)
    trainer = with_optimizer(net.collect_params())
    trainer.load_states(path)
    close(train(net, trainer, range(2, STEPS), own), expected)


def case_clipping_sees_the_sum():
    net = make_net()
    actual = train(net, with_trainer(net.collect_params()), rows=own, clip=2)
    close(actual, alone(clip=2))


def case_any_size_passes_that_are_added_to_a_sum():
    weights = [parameter("first"), parameter("second")]
    for weight in weights:
        weight.grad_req = "add"
    trainer = hvd.DistributedTrainer(weights, "sgd", {"learning_rate": 1})

    def add_and_sum(used, slope):
        with autograd.record():
            loss = sum(weight.data().sum() * slope for weight in used)
        loss.backward()
        trainer.allreduce_grads()

    add_and_sum(weights, 100)
    for weight in weights:
        weight.zero_grad()
    add_and_sum(weights, RANK + 1)
    add_and_sum(weights[:1], 10)
    add_and_sum(weights[: 1 + (RANK == 0)], SIZE)
    trainer.step(1)
    steps = [(SIZE + 1) / 2 + 10 + SIZE, (SIZE + 1) / 2 + 1]
    close([each.data().asnumpy() for each in weights], [np.full((3, 2), -s) for s in steps])


def case_gradients_are_summed_once_however_often_it_is_asked_for():
    net = make_net()
    trainer = with_trainer(net.collect_params())
    with mock.patch.object(trainer, "update", trainer.step):
        close(train(net, trainer, rows=own, clip=2), alone(clip=2))

    weight = parameter("weight")
    trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1})
    for slope in (100, RANK + 1):  # the first is summed, looked at and discarded
        with autograd.record():
            loss = weight.data().sum() * slope
        loss.backward()
        trainer.allreduce_grads()
    trainer.step(1)
    close([weight.data().asnumpy()], [np.full((3, 2), -(SIZE + 1) / 2)])


def case_compression_and_a_wrapped_optimizer():
    expected, net = alone(("sgd", {"learning_rate": 0.05})), make_net()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.05))
        trainer = hvd.DistributedTrainer(
            net.collect_params(), optimizer, None, hvd.Compression.fp16
        )
    assert "unwrapped" in str(caught[0].message)
    close(train(net, trainer, rows=own), expected, 1e-3)


def case_the_module_interface():
    def fit(wrap, rows, seed):
        mx.random.seed(seed)
        inputs, labels = (
            rows(normal(2 * BATCH * SIZE, 3)),
            rows(normal(2 * BATCH * SIZE, 2, seed=1)),
        )
        data = mx.io.NDArrayIter(inputs, {"y": labels}, len(inputs) // 2)
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        module = mx.mod.Module(
            mx.sym.LinearRegressionOutput(dense, mx.sym.var("y")), label_names=["y"]
        )
        module.bind(data.provide_data, data.provide_label)
        module.init_params(mx.init.Xavier())
        arguments, others = module.get_params()
        hvd.broadcast_parameters(arguments)
        module.set_params(arguments, others)
        optimizer = wrap(mx.optimizer.SGD(0.9, learning_rate=0.1, rescale_grad=2 / len(inputs)))
        module.fit(data, eval_metric="mse", kvstore=None, optimizer=optimizer, num_epoch=2)
        return [value.asnumpy() for _, value in sorted(module.get_params()[0].items())]

    close(fit(hvd.DistributedOptimizer, own, RANK), fit(lambda x: x, lambda x: x, 0))


def parameter(name, **options):
    made = gluon.Parameter(name, shape=(3, 2), init="zeros", **options)
    made.initialize()
    return made


def case_frozen_sparse_and_unevenly_used_parameters():
    frozen, table = parameter("frozen", grad_req="null"), parameter("t", grad_stype="row_sparse")
    heads = [parameter(f"head{at}") for at in range(3)]
    trainer = hvd.DistributedTrainer([frozen, table, *heads], "sgd", {"learning_rate": 1})
    for turn in range(2):  # the second time, the other head's gradient is left over
        with autograd.record():
            rows = nd.Embedding(nd.array([RANK, 0]), table.data(), 3, 2, sparse_grad=True)
            loss = rows.sum() + heads[(RANK + turn) % 2].data().sum() + frozen.data().sum()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    actual = [each.data().asnumpy()[:, 0] for each in (frozen, table, *heads)]
    close(actual, [[0] * 3, [-3, -1, 0], [-1] * 3, [-1] * 3, [0] * 3])


def case_a_numpy_style_parameter_that_one_rank_uses():
    with mx.np_shape(True), mx.util.np_array(True):
        weight = parameter("weight")
        trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1})
        if RANK:
            with autograd.record():
                loss = weight.data().sum()
            loss.backward()
        trainer.step(1)
        close([weight.data().asnumpy()], [np.full((3, 2), -1 / SIZE)])


def case_any_size_a_trainer_on_a_subset():
    rest, weight = hvd.add_process_set(range(1, SIZE)), parameter("weight")
    trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1}, process_set=rest)
    with autograd.record():
        loss = weight.data().sum() * (RANK + 1)
    loss.backward()
    trainer.step(1)
    close([weight.data().asnumpy()], [np.full((3, 2), -(SIZE + 2) / 2 if RANK else -1)])


def case_a_rank_without_data_joins():
    weight = parameter("weight")
    trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1})
    if RANK:
        with autograd.record():
            loss = weight.data().sum()
        loss.backward()
        trainer.step(1)
    hvd.broadcast_parameters({"weight": weight}, hvd.join())
    close([weight.data().asnumpy()], [np.full((3, 2), -1 / SIZE)])


def case_collectives_wait_for_mxnets_engine():
    x = nd.ones((300, 300))
    before = nd.dot(x, nd.dot(x, x))  # still reading x
    x *= RANK + 1
    after = nd.dot(x, nd.dot(x, x))
    assert hvd.allreduce_(x, False, "x", 5) is x
    corners = [each[-1, -1].asscalar() for each in (before, after, x)]
    close(corners, [9e4, 9e4 * (RANK + 1) ** 3, 3])


def case_arrays_on_another_device_go_through_the_host():
    """A second CPU context stands in for a GPU."""
    device, expected, describe = mx.cpu(1), alone(), tensors.operations.describe

    def describe_host_arrays(source, target):
        assert source.context == target.context == mx.cpu(0)
        return describe(source, target)

    with (
        mock.patch.object(tensors, "_is_on_host", lambda array: array.context != device),
        mock.patch.object(tensors.operations, "describe", describe_host_arrays),
        device,
    ):
        net = make_net(RANK)
        hvd.broadcast_parameters(net.collect_params())
        close(train(net, with_trainer(net.collect_params()), rows=own), expected)
        rows = nd.full(SIZE, RANK + 1)
        calls = (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter, hvd.allreduce_)
        results = [call(rows) for call in calls]
    assert all(each.context == device for each in results) and results[-1] is rows
    close([each.asnumpy() for each in results], [[1.5] * 2, [1, 1, 2, 2], [1, 2], [1.5], [1.5] * 2])


def case_a_stall_keeps_its_type():
    stall = hvd.StalledError("waited", 1)
    with mock.patch.object(tensors.operations, "describe", side_effect=stall):
        for kind in (hvd.StalledError, mx.MXNetError):
            with raises(kind, "waited"):
                hvd.allreduce(nd.ones(1))


def case_errors_and_horovods_names():
    with raises(mx.MXNetError, "Mismatched shapes"):
        hvd.allreduce(nd.ones(RANK + 1))
    with raises(mx.MXNetError, "Mismatched shapes of odd"):
        odd = gluon.Parameter("odd", shape=(RANK + 1,), init="zeros")
        odd.initialize()
        hvd.broadcast_parameters({"odd": odd})
    net = make_net()
    if RANK:
        net(nd.array(IMAGES[0]))
    with raises(mx.MXNetError, "not on the root"):
        hvd.broadcast_parameters(net.collect_params())
    with raises(ValueError, "collect_params"):
        hvd.broadcast_parameters([nd.ones(1)])

    import horovod.mxnet

    assert all(getattr(horovod.mxnet, name) is getattr(hvd, name) for name in hvd.__all__)
    assert horovod.mxnet.mpi_ops.allreduce is hvd.mpi_ops.allreduce is hvd.allreduce
    assert horovod.mxnet.functions.broadcast_object is hvd.functions.broadcast_object
    assert horovod.mxnet.compression.Compression is hvd.Compression


def case_a_parameter_that_has_drifted_is_named():
    net = make_net()
    hvd.check_consistency(net)
    net(nd.array(IMAGES[0]))
    hvd.broadcast_parameters(net.collect_params())
    hvd.check_consistency(net.collect_params())
    net[1].bias.data()[0] += 1e-3 * RANK
    with raises(hvd.DriftError, "1 of 4", "net_dense0_bias on ranks [1]"):
        hvd.check_consistency(net)
