"""Training with shard=True."""

import copy
import random
from collections import Counter

import torch
from harness import raises
from setting import Distributed, OneProcess, batch_of, equals_one_process, make_model
from torch import nn, optim
from torch.testing import assert_close
from torch_device import DEVICE

import hpcdl.torch as hvd
from hpcdl.torch.sharding.plan import Form, extended


def train(setting, model, optimizer, steps=range(4), after_backward=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        setting.loss(model, step).backward()
        after_backward()
        optimizer.step()
    return model


def sharded(kind=optim.AdamW, model=None, **options):
    model = model or make_model()
    return model, Distributed().wrap(kind(model.parameters(), 0.01), model, shard=True, **options)


def state_bytes(optimizer):
    values = (each for entry in optimizer.state.values() for each in entry.values())
    return sum(each.untyped_storage().nbytes() for each in values if each.ndim)


class Lamb(optim.Optimizer):
    """Needs whole tensors. It takes every parameter that it lists to have a gradient."""

    def __init__(self, parameters, lr, clips=False):
        super().__init__(parameters, {"lr": lr})
        self.clips = clips

    @torch.no_grad()
    def step(self, closure=None):
        listed = [(each, group["lr"]) for group in self.param_groups for each in group["params"]]
        scale = sum(each.grad.square().sum() for each, _ in listed) ** -0.5 if self.clips else 1
        for each, lr in listed:
            mean = self.state[each].setdefault("mean", torch.zeros_like(each))
            mean.lerp_(each.grad * scale, 0.1)
            each -= lr * each.norm() / mean.norm() * mean


class Decaying(optim.SGD):
    """Goes on after its base's step, whose hooks run as well."""

    def step(self, closure=None):
        super().step(closure)
        for each in self.param_groups[0]["params"]:
            each.data *= 0.9 + 0.01 * each.data.mean()


class Layerwise(optim.Optimizer):
    """A parameter's place matters, and all have state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for place, each in enumerate(self.param_groups[0]["params"]):
            total = self.state[each].setdefault("total", torch.zeros_like(each))
            if each.grad is not None:
                each -= 0.01 * 0.8**place * total.add_(each.grad)


@equals_one_process
def case_every_optimizer_shards(setting):
    names = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD Adafactor Muon"
    kinds = [(getattr(optim, name), {}) for name in names.split() if hasattr(optim, name)]
    kinds += [(Lamb, {}), (Decaying, {"momentum": 0.9}), (optim.Adam, {"amsgrad": True})]
    kinds += [
        (Layerwise, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": DEVICE == "cpu"}),
    ]
    if DEVICE == "cpu" and torch.__version__ >= "2.4":
        kinds.append((optim.AdamW, {"fused": True}))
    weights = []
    for kind, options in kinds if DEVICE == "cpu" else kinds[4::5]:
        model = make_model()
        trained = [each for each in model.parameters() if each.ndim == 2 or "Muon" not in str(kind)]
        train(setting, model, setting.wrap(kind(trained, lr=0.01, **options), shard=True))
        weights += trained
    return weights


@equals_one_process
def case_a_sharded_step_with_groups_a_scheduler_clipping_hooks_and_a_closure(setting):
    model, seen = make_model(), []
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
    plain = optim.AdamW(groups, 0.01, eps=1e-3)
    scheduler = optim.lr_scheduler.StepLR(plain, 1, 0.5)
    optimizer = setting.wrap(plain, model, shard=True)

    def look(optimizer, *_):
        listed = [each for group in optimizer.param_groups for each in group["params"]]
        seen.append(nn.utils.parameters_to_vector(listed).detach())

    optimizer.register_step_pre_hook(look)
    optimizer.register_step_post_hook(look)
    for step in range(4):
        if step == 2:
            optimizer.add_param_group({"params": model[4].parameters(), "initial_lr": 0.01})
            scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure(step=step):
            model.zero_grad()
            setting.loss(model, step).backward()
            nn.utils.clip_grad_norm_(model[:3].parameters(), 0.01)
            return step

        assert optimizer.step(closure) == step
        scheduler.step()
    return [*seen, *model.parameters()]  # torch 2.1 may run no hook


@equals_one_process(tolerance=1e-5)
def case_a_sharded_step_under_a_scaler_that_overflows(setting):
    weights = []
    for fused in (False, True) if DEVICE == "cpu" and torch.__version__ >= "2.4" else ():
        model, scaler = make_model().float(), torch.amp.GradScaler(DEVICE)
        plain = optim.Adam(model.parameters(), 0.01, eps=1e-3, fused=fused)
        optimizer = setting.wrap(plain, model, shard=True)
        for step in range(4):

            def loss_of(rank, step=step, model=model):
                factor = float("inf") if (rank, step) == (1, 1) else 1
                return model(batch_of(rank, step).float()).square().mean() * factor

            optimizer.zero_grad()
            scaler.scale(setting.mean_over_ranks(loss_of)).backward()
            scaler.step(optimizer)
            scaler.update()
        weights += [*model.parameters(), torch.tensor(scaler.get_scale())]
    return weights or [torch.zeros(1)]


@equals_one_process
def case_sharded_parameters_of_any_layout(setting):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 40, 2), nn.Flatten()).to(memory_format=torch.channels_last)
    model.table, model.unused = nn.Embedding(90, 4, sparse=True), nn.Linear(3, 3)
    odd = [torch.ones(()), torch.ones(0), torch.full((200,), 1 + 1j), torch.ones(9, 7).T]
    extras = list(map(nn.Parameter, odd))
    optimizer = setting.wrap(optim.SGD([*model.parameters(), *extras], 0.01, 0.9), shard=True)

    def loss_of(rank):
        images = batch_of(rank, step, (3, 2, 2))
        rest = sum((each.abs() - rank).square().sum() for each in extras)
        return model[0](images).square().mean() + rest + lookup(rank)

    def lookup(rank):
        return model.table(torch.tensor([rank, 40 + step, 89])).square().sum()

    for step in range(3):  # noqa: B007
        optimizer.zero_grad()
        setting.mean_over_ranks(loss_of).backward()
        optimizer.step()
    return [*model.parameters(), *extras]


def case_each_rank_holds_its_share_of_the_state_as_layers_thaw():
    def run(setting):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 3000), nn.Linear(3000, 1), nn.Linear(1, 2))
        model.unused = nn.Parameter(torch.ones(100_000))
        optimizer, held = setting.wrap(optim.AdamW(model.parameters()), model, shard=True), []
        for thawed in (2, 1, 0):
            model.requires_grad_(False)[thawed:].requires_grad_()
            train(setting, model, optimizer, [thawed])
            held.append(state_bytes(optimizer))
        return optimizer, held

    (optimizer, own), (plain, whole) = run(Distributed()), run(OneProcess())
    assert all(a <= 1.15 * b / hvd.size() for a, b in zip(own[1:], whole[1:])), (own, whole)
    if gathered := optimizer.gather_state_dict():  # with the counts of steps, which differ
        assert_close(gathered["state"], plain.state_dict()["state"], check_device=False)


def case_a_plan_is_balanced_for_any_number_of_ranks():
    draw = random.Random(0)
    for ranks in (2, 3, 7, 64, 512):
        plan, forms = {}, {}
        for round_ in range(4):
            sizes = [int(10 ** draw.uniform(0, 7)) for _ in range(draw.choice([1, 5, 900]))]
            forms |= {f"{round_}.{n}": Form((size,), (1,), 4) for n, size in enumerate(sizes)}
            forms["first"] = Form((10**6,), (1,), 2)
            before, plan, loads = plan, extended(plan, forms, range(ranks), True), Counter()
            assert all(plan[label] == pieces for label, pieces in before.items())
            for label, pieces in plan.items():
                edges = [0, *(each.stop for each in pieces)]
                assert [each.start for each in pieces] + [forms[label].elements] == edges
                for rank, start, stop in pieces:
                    loads[rank] += (stop - start) * forms[label].element_bytes
            assert max(loads.values()) <= 1.1 * sum(loads.values()) / ranks


def case_a_process_set_shards_among_its_members():
    others = hvd.add_process_set(range(1, hvd.size()))
    model, optimizer = sharded(process_set=others)
    expected, setting = make_model(), OneProcess()
    setting.ranks = others.ranks if others.included() else [hvd.rank()]
    train(setting, expected, plain := optim.AdamW(expected.parameters(), 0.01))
    train(Distributed(), model, optimizer)
    assert_close(model.state_dict(), expected.state_dict())
    assert state_bytes(optimizer) <= state_bytes(plain) * 1.15 / len(setting.ranks)


def case_what_cannot_be_sharded_is_refused_by_name():
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters, lr):
            self.inner = optim.SGD(parameters, lr)
            super().__init__(self.inner.param_groups, {})

    class LooksAhead(optim.SGD):
        def step(self, closure):
            super().step()
            closure()

    class Averaging(optim.SGD):
        def eval(self):
            pass

    class Hoarding(optim.SGD):
        def step(self, closure=None):
            self.gradients = [each.grad for each in self.param_groups[0]["params"]]

    class Nesting(optim.SGD):
        def state_dict(self):
            return {"base": super().state_dict()}

    refused = {
        "Hoarding...outside its `state`": Hoarding,
        "Nesting...state_dict": Nesting,
        "LBFGS": optim.LBFGS,
        "Lamb...gradients of others": lambda *arguments: Lamb(*arguments, clips=True),
        "Wrapper...wraps": Wrapper,
        "LooksAhead...other weights": LooksAhead,
        "Averaging...eval": Averaging,
    }
    for message, kind in refused.items():
        with raises(ValueError, *message.split("...")):
            sharded(kind)
    with raises(ValueError, "Adasum"):
        sharded(op=hvd.Adasum)
    model = make_model()
    model[2].bias.data = model[0].bias.data
    with raises(ValueError, "bias, which shares memory"):
        train(Distributed(), *sharded(model=model))


def case_ranks_that_would_step_their_shards_differently_are_told():
    model, optimizer = sharded()
    train(Distributed(), model, optimizer, [0])
    before = copy.deepcopy(model.state_dict())
    optimizer.param_groups[0]["lr"] = 0.01 if hvd.rank() else 0.5
    with raises(hvd.MismatchError, "lr=0.01", "lr=0.5"):
        train(Distributed(), model, optimizer, [1])
    optimizer.param_groups[0]["lr"] = 0.01
    if whole := optimizer.gather_state_dict():
        optimizer.load_state_dict(whole)
    with raises(hvd.MismatchError, "broadcast_optimizer_state"):
        train(Distributed(), model, optimizer, [1])
    hvd.broadcast_optimizer_state(optimizer, 0)
    if hvd.rank():
        with raises(hvd.MismatchError, "join"):
            train(Distributed(), model, optimizer, [1])
    hvd.join()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def case_a_shard_does_not_step_alone():
    model, optimizer = sharded()
    train(Distributed(), model, optimizer, [0])
    hvd.shutdown()
    with raises(ValueError, "gather_state_dict"):
        optimizer.step()
