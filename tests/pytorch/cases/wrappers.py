"""Optimizers that wrap others, in the ways in which published ones are written."""

import collections
import copy
import io
import itertools

import torch
from harness import raises
from idioms import train
from setting import Distributed, OneProcess, assert_same_on_all_ranks, make_model
from torch.optim import LBFGS, SGD, Optimizer

import hpcdl.torch as hvd
from hpcdl.torch.elastic import gradients
from hpcdl.torch.nested_optimizers import nest_of


class Plain:
    """No Optimizer, and its groups have no setter."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


class Delegating(Plain, Optimizer):
    pass


class Forgetful(Delegating):
    """It shares the groups once, and not again after a load."""

    param_groups = None

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups


class Resharing(Forgetful):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.param_groups = self.inner.param_groups


class Sharpness(Optimizer):
    """As SAM: its state dict lacks the inner optimizer's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.param_groups = self.param_groups


class Lookahead(Delegating):
    """Its state dict lacks its own state."""

    def __init__(self, inner):
        self.inner, self.state = inner, collections.defaultdict(dict)

    def step(self, closure=None):
        self.inner.step(closure)
        for each in self.param_groups[0]["params"]:
            slow = self.state[each].setdefault("slow", each.detach().clone())
            each.data.copy_(slow.lerp_(each.data, 0.5))


class Counting(Delegating):
    """Its state dict has a form of its own."""

    steps = 0

    def step(self):
        self.steps += 1
        if self.steps % 3:
            self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "steps": self.steps}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.steps = saved["steps"]


def nests():
    """Each takes a setting and a plain optimizer, and returns what the program steps."""
    for kind in (Plain, Delegating, Forgetful, Resharing, Sharpness, Lookahead, Counting):
        yield lambda setting, plain, kind=kind, **how: kind(setting.wrap(plain, **how))
        yield lambda setting, plain, kind=kind, **how: setting.wrap(kind(plain), **how)
    yield lambda setting, plain, **how: Resharing(Lookahead(setting.wrap(plain, **how)))


def build(nest, setting, **options):
    model = make_model()
    return model, nest(setting, SGD(model.parameters(), 0.1, momentum=0.9), **options)


def decay(setting, model, optimizer, steps):
    for step in steps:
        train(setting, model, optimizer, [step])
        optimizer.param_groups[0]["lr"] /= 2  # as a scheduler does, which takes only an Optimizer
    return model


def check(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(model.parameters())


def through_a_file(contents):
    file = io.BytesIO()
    torch.save(contents, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)


def case_wrappers_get_the_roots_state_and_follow_a_schedule():
    def broadcast(model, optimizer):
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)

    def sync(model, optimizer):
        hvd.elastic.TorchState(model, optimizer).sync()

    for nest, share in itertools.product(nests(), (broadcast, sync)):
        expected = decay(OneProcess(), *build(nest, OneProcess()), range(5))
        parts = build(nest, Distributed())
        decay(Distributed(), *parts, range(2))
        for each in nest_of(parts[1]) if hvd.rank() else ():  # as if it had just started
            getattr(each, "state", {}).clear()
            each.steps, each.param_groups[0]["lr"] = 0, 0.1
        share(*parts)
        check(decay(Distributed(), *parts, range(2, 5)), expected)


def case_wrappers_are_restored_and_resume_inside_an_accumulation():
    def finish(setting, model, optimizer):
        setting.loss(model, 8).backward()
        optimizer.step()
        return decay(setting, model, optimizer, range(2, 5))

    for nest in nests():
        setting, (model, optimizer) = OneProcess(), build(nest, OneProcess())
        decay(setting, model, optimizer, range(2)).zero_grad()
        setting.loss(model, 7).backward()
        expected = finish(setting, model, optimizer)

        setting = Distributed()
        model, optimizer = build(nest, setting, backward_passes_per_step=2)
        state = hvd.elastic.TorchState(model, optimizer)
        decay(setting, model, optimizer, range(2))
        state.restore()
        decay(setting, model, optimizer, range(2)).zero_grad()
        setting.loss(model, 7).backward()
        state.commit()
        contents = through_a_file(state.commit_contents())
        finish(setting, model, optimizer)
        state.restore()
        check(finish(setting, model, optimizer), expected)

        model, optimizer = build(nest, setting, backward_passes_per_step=2)
        hvd.elastic.TorchState(model, optimizer).load_commit_contents(contents)
        check(finish(setting, model, optimizer), expected)


def case_the_original_optimizer_stands_for_the_distributed_one():
    def run(setting):
        model = make_model()
        plain = SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        optimizer = setting.wrap(plain, model, backward_passes_per_step=2)
        state = hvd.elastic.TorchState(model, plain, scheduler=scheduler)
        hvd.broadcast_optimizer_state(plain, 0)
        for step in range(3):
            optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
            optimizer.zero_grad()
            setting.loss(model, step).backward()
            if isinstance(setting, Distributed):
                state.commit()
                gradients.forget_unfinished_step()
                state.restore()
            setting.loss(model, 9).backward()
            optimizer.step()
            scheduler.step()
        return model

    check(run(Distributed()), run(OneProcess()))


def case_the_bare_state_dict_of_a_wrapper_is_resumed():
    """Such was the commit of one that is no Optimizer."""
    model = make_model()
    optimizer = Plain(SGD(model.parameters(), 0.1))
    saved = SGD(model.parameters(), 0.7).state_dict()
    state = hvd.elastic.TorchState(optimizer=optimizer)
    state.load_commit_contents({"values": {"model": None}, "objects": {"optimizer": [saved]}})
    assert optimizer.param_groups[0]["lr"] == 0.7


def case_a_wrapped_line_search_sees_all_ranks_loss():
    def run(setting):
        model = make_model()
        searching = LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer = setting.wrap(Delegating(searching))

        def closure():
            optimizer.zero_grad()
            loss = setting.loss(model, 0)
            loss.backward()
            return loss

        optimizer.step(closure)
        return model

    check(run(Distributed()), run(OneProcess()))


def case_a_wrapper_that_cannot_be_wrapped_is_refused():
    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self):
            self.inner.step()

    plain = SGD(make_model().parameters(), 0.1)
    for optimizer, phrase in [
        (Forwarding(plain), "put it around"),
        (hvd.DistributedOptimizer(plain), "already"),
        ("sgd", "expected an optimizer"),
    ]:
        with raises(ValueError, phrase):
            hvd.DistributedOptimizer(optimizer)
