"""As elastic_trainer.py, with a sharded AdamW. It ends with the weights of one process."""

import os
import socket
import time
from pathlib import Path

import torch
from elastic_trainer import WORKER, initialize_again, publish, suffer

import hpcdl.torch as hvd
from hpcdl import elastic
from hpcdl.torch.elastic import shards

torch.set_default_dtype(torch.float64)


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
    return model, torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)


def step(model, optimizer, number, ranks):
    optimizer.zero_grad()
    inputs = torch.arange(4).add(torch.tensor(ranks).unsqueeze(1)).mul(number).sin()
    (model(inputs) - inputs[:, :1].abs()).square().mean().backward()
    optimizer.step()


def slowly(flags, name, on_any_rank=shards.on_any_rank):
    """Widens the moments in which only some ranks have their copies, or have committed."""
    time.sleep(0.002)
    on_any_rank(flags, name)
    time.sleep(0.002)


def train(state):
    while not hvd.allreduce(torch.tensor(Path("finish").exists()), op=hvd.Max):
        suffer("collective")
        step(model, optimizer, len(state.sizes), [hvd.rank()])
        state.sizes.append(hvd.size())
        suffer("commit")
        state.commit()
        state.commit()  # as in a validation pass, where no step comes in between
        copies = state._handlers["optimizer"]._copies._peers.values()
        assert sum(map(len, copies)) <= 2 * 5, "copies pile up"
        members = hvd.allgather_object(int(WORKER))
        where = {"pid": os.getpid(), "agent": os.getppid(), "host": socket.gethostname()}
        publish("status", members=members, steps=len(state.sizes), **where)
        time.sleep(0.01)


shards.on_any_rank = slowly
model, optimizer = build()
hvd.init()
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=True)
state = hvd.elastic.TorchState(model, optimizer, sizes=[])
elastic.run_fn(train, initialize_again)(state)
expected, plain = build()
for number, size in enumerate(state.sizes):
    step(expected, plain, number, range(size))
torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-8, atol=1e-10)
publish("result", weights=model[0].weight.sum().item(), epochs=len(state.sizes))
