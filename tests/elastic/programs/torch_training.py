"""Trains through failures, and compares with one process that trains on the committed batches."""

import os

import numpy as np
import torch
from faults import die, grow, report, stumble
from torch import nn

import hpcdl.torch as hvd
from hpcdl.selftest.cases import reference

hvd.init()
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE == "cuda":
    torch.cuda.set_device(hvd.gpu_index())
    torch.set_default_device(DEVICE)
if "TEST_OWN_NCCL_HOST" in os.environ:
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
INPUTS, TARGETS = torch.randn(2000, 4), torch.randn(2000, 2)
BATCH = 3


class Tap(nn.Module):
    """Calls `action` in the forward pass, and in the middle of the backward pass."""

    action = staticmethod(lambda place: None)

    def forward(self, values):
        self.action("forward")
        values.register_hook(lambda _: self.action("backward"))
        return values


def build(kind, norm, seed=0):
    torch.manual_seed(seed)
    # The last layer is large enough to be sent while the backward pass goes on.
    width = 1 << 19 if norm is None else 8
    tail = [nn.Linear(2, width), nn.Linear(width, 2)] if kind == "large" else []
    model = nn.Sequential(nn.Linear(4, 6), (norm or nn.Identity)(6), Tap(), nn.Linear(6, 2), *tail)
    rate = 1e-7 if kind == "large" else 0.02
    groups = [
        {"params": model[0].parameters(), "weight_decay": 0.1, "name": "body"},
        {"params": model[1:].parameters(), "lr": rate / 2, "name": "head"},
    ]
    if kind == "adam":
        optimizer = torch.optim.Adam(groups, rate, eps=1e-3)
    else:
        optimizer = torch.optim.SGD(groups, rate, momentum=0.9 if kind == "momentum" else 0)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def loss_on(model, indices):
    return nn.functional.mse_loss(model(INPUTS[indices]), TARGETS[indices])


def one_process(log, kind, op, passes, norm, clips):
    model, optimizer, scheduler = build(kind, norm and nn.BatchNorm1d)
    for start in range(0, len(log), passes):
        optimizer.zero_grad()
        if op == hvd.Adasum:
            adasum_step(model, optimizer, log[start : start + passes])
        else:
            for shares in log[start : start + passes]:
                scale = len(shares) if op == hvd.Sum else 1
                (scale * loss_on(model, np.ravel(shares))).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        scheduler.step()
    return model, optimizer


def adasum_step(model, optimizer, batches):
    parameters = list(model.parameters())
    starts, updates = [each.detach().clone() for each in parameters], []
    size = len(batches[-1])
    for rank in range(size):
        optimizer.zero_grad()
        for shares in batches:  # a pass from an earlier world has become the ranks' average
            loss_on(model, shares[rank] if len(shares) == size else np.ravel(shares)).backward()
        optimizer.step()
        updates.append(
            [(each.detach() - start).numpy(force=True) for each, start in zip(parameters, starts)]
        )
        for each, start in zip(parameters, starts):
            each.data.copy_(start)
    for each, parts in zip(parameters, zip(*updates)):
        averages_nodes = DEVICE == "cuda" and hvd.nccl_built()
        each.data += torch.tensor(np.mean(parts, 0) if averages_nodes else reference.adasum(parts))


def scenario(name, fault, kind="momentum", op=hvd.Average, passes=1, batches=8, **options):
    """`fault(batch, place)` is called all through each step."""
    norm, clips = options.pop("norm", None), options.pop("clips", False)
    commits_every = options.pop("commits_every", 1)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=3, enabled=options.pop("scales", False))
    model, optimizer, scheduler = build(kind, norm, seed=hvd.rank())
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), op=op, backward_passes_per_step=passes, **options
    )
    groups = list(optimizer.param_groups)
    sampler = hvd.elastic.ElasticSampler(INPUTS)
    state = hvd.elastic.TorchState(
        model, optimizer, sampler=sampler, extras=[scheduler, scaler], log=[], loss=None
    )
    model[2].action = lambda place: fault(len(state.log), place)

    @hvd.elastic.run
    def train(state):
        for number, indices in enumerate(torch.utils.data.BatchSampler(sampler, BATCH, False)):
            if len(state.log) == batches:
                return
            shares = hvd.allgather_object(indices)
            hvd.allreduce_async(torch.ones(1), name=f"{name} never awaited {len(state.log)}")
            state.loss = loss_on(model, indices)
            scaler.scale(state.loss).backward()
            if (len(state.log) + 1) % passes == 0:
                scaler.unscale_(optimizer)
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                fault(len(state.log), "before step")
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
            sampler.record_batch(number, BATCH)
            fault(len(state.log), "before commit")
            state.log.append(shares)
            if len(state.log) % commits_every == 0:
                state.commit()

    train(state)
    expected, plain = one_process(state.log, kind, op, passes, norm, clips)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-11)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert all(now is before for now, before in zip(optimizer.param_groups, groups))
    used = [index for shares in state.log for share in shares for index in share]
    assert len(set(used)) == len(used) == sampler.processed_num
    report(name, [len(shares) for shares in state.log])


def adasum_from_4_to_3_to_5():
    def fault(batch, place):
        if (batch, place) == (3, "backward"):
            die("lost", 2)
        if (batch, place) == (7, "before commit"):
            grow(6, 5)  # the lost rank's slot stays barred

    scenario("4 to 3 to 5", fault, "plain", hvd.Adasum, passes=2, batches=14)


@hvd.elastic.run
def shrink_to_3(state):
    grow(3, 3)
    while hvd.size() > 3:
        state.commit()


def failures_everywhere():
    def everywhere(name):
        places = {
            1: "forward",
            4: "backward",
            7: "before step",
            10: "before commit",
            13: "backward",
        }

        def fault(batch, place):
            if places.get(batch) == place:
                stumble(f"{name}.{batch}", batch % hvd.size())

        return fault

    setups = {
        "adam": {"kind": "adam", "norm": hvd.SyncBatchNorm, "clips": True, "scales": True},
        "accumulating": {"passes": 4, "clips": True},
        "summing": {"passes": 4, "op": hvd.Sum},
        "seldom": {"passes": 2, "commits_every": 3, "wait_in_backward": False},
        "large": {"kind": "large"},
        "sharded": {"kind": "adam", "shard": True, "passes": 2, "clips": True, "commits_every": 3},
        "adasum": {"kind": "plain", "op": hvd.Adasum, "passes": 2, "commits_every": 2},
    }
    for name, options in setups.items():
        scenario(name, everywhere(name), batches=8 if name == "large" else 16, **options)

    def lose_rank_0(batch, place):
        if (batch, place) == (5, "backward"):
            die(f"lost at {hvd.size()}", 0 if hvd.size() == size else None)

    # In the middle of an accumulation, so the lost rank's passes must not be lost with it.
    size = 3
    scenario("to two", lose_rank_0, passes=4, op=hvd.Sum)
    size = 2
    scenario("to one", lose_rank_0, passes=4, clips=True, shard=True)


adasum_from_4_to_3_to_5()
shrink_to_3(hvd.elastic.ObjectState())
failures_everywhere()
