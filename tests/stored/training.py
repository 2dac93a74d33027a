"""The training that wrote v1/, and that the tests carry on.

With the release installed, in v1/:
    KERAS_BACKEND=torch HPCDL_TIMELINE=DYNAMIC hpcdl run -np 2 python ../training.py
"""

import numpy as np
import torch

import hpcdl
import hpcdl.torch as hvd

ROWS = torch.arange(96, dtype=torch.double).cos().view(32, 3)
BATCH_OF_TWO_RANKS = 4
PASSES = 2


def make():
    model = torch.nn.Linear(3, 1, dtype=torch.double)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def distributed(model, optimizer):
    return hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), backward_passes_per_step=PASSES, groups=1
    )


def one_pass(model, optimizer, number, rows):
    model(ROWS[rows]).square().mean().backward()
    if number % PASSES == PASSES - 1:
        optimizer.step()
        optimizer.zero_grad()


def elastic_training(passes):
    model, optimizer = make()
    sampler = hvd.elastic.ElasticSampler(ROWS, shuffle=False)
    state = hvd.elastic.TorchState(model, distributed(model, optimizer), sampler=sampler, passes=0)
    state.keep_on_disk("elastic-torch.state")

    @hvd.elastic.run
    def train(state):
        batch = BATCH_OF_TWO_RANKS // hvd.size()
        for rows in torch.utils.data.BatchSampler(sampler, batch, drop_last=False):
            if state.passes < passes:
                one_pass(model, state.optimizer, state.passes, rows)
                sampler.record_batch(state.passes, batch)
                state.passes += 1
                state.commit()

    train(state)
    return model


def keras_training(passes):
    import keras

    import hpcdl.keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    optimizer = hpcdl.keras.DistributedOptimizer(
        keras.optimizers.SGD(0.1, momentum=0.5),
        backward_passes_per_step=PASSES,
        average_aggregated_gradients=True,
    )
    model.compile(optimizer, "mse")
    state = hpcdl.keras.elastic.KerasState(model, passes=0)
    state.keep_on_disk("elastic-keras.state")

    @hpcdl.keras.elastic.run
    def train(state):
        while state.passes < passes:
            rows = ROWS.float().split(BATCH_OF_TWO_RANKS)[state.passes][hvd.rank() :: hvd.size()]
            model.train_on_batch(rows.numpy(), np.zeros(len(rows)))
            state.passes += 1
            state.commit()

    train(state)
    return model


def write():
    hvd.start_timeline("timeline.json")
    hpcdl.allreduce(np.ones(256, np.float32), name="loss")
    hpcdl.broadcast(np.ones(2), 0, name="seed")
    hvd.stop_timeline()

    model, optimizer = make()
    optimizer = distributed(model, optimizer)
    for number, rows in enumerate(torch.arange(16).split(BATCH_OF_TWO_RANKS)):
        one_pass(model, optimizer, number, rows[hvd.rank() :: 2])
    hpcdl.save_checkpoint({"step": 2, "weights": np.arange(3.0)}, "checkpoint.pkl")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    hvd.save_checkpoint(state, "checkpoint.pt")
    with_options = hvd.DistributedOptimizer(
        torch.optim.SGD(make()[0].parameters(), lr=1),
        compression=hvd.Compression.fp16,
        op=hvd.Sum,
        sparse_as_dense=True,
        process_set=hvd.add_process_set([0]),
        wait_in_backward=False,
    )
    if hvd.rank() == 0:
        torch.save((model, optimizer, with_options), "optimizers.pt")

    # Both stop inside an accumulation.
    elastic_training(5)
    keras_training(5)


if __name__ == "__main__":
    hvd.init()
    write()
