"""Saving, loading and broadcasting the state of an optimizer with shard=True."""

import copy
import pickle
import tempfile
from argparse import Namespace
from pathlib import Path
from unittest import mock

import torch
from harness import raises
from setting import Distributed, OneProcess, equals_one_process, make_model
from sharding import Lamb, Layerwise, sharded, state_bytes, train
from torch import nn, optim
from torch.testing import assert_close
from torch_device import DEVICE

import hpcdl.torch as hvd
from hpcdl.torch.sharding import transfer


def unbroken(kind, steps):
    model = make_model()
    train(OneProcess(), model, optimizer := kind(model.parameters(), 0.01), range(steps))
    return model, optimizer


def shared_folder():
    folder = tempfile.TemporaryDirectory()
    return folder, Path(hvd.broadcast_object(folder.name))


@mock.patch.object(transfer, "_ROUND_BYTES", 100)
def case_a_checkpoint_of_shards_is_an_ordinary_optimizers():
    for kind in (optim.AdamW, optim.Adagrad, Lamb, Layerwise):
        (model, optimizer), (_kept, folder) = sharded(kind), shared_folder()
        train(Distributed(), model, optimizer, range(2))
        hvd.save_checkpoint({"optimizer": [optimizer.state_dict()]}, folder / "saved")
        (saved,) = hvd.load_checkpoint(folder / "saved")["optimizer"]
        plain = unbroken(kind, 2)[1]
        assert_close(saved["state"], plain.state_dict()["state"], check_device=False)
        assert saved["param_groups"] == plain.state_dict()["param_groups"]

        resumed, optimizer = sharded(kind, copy.deepcopy(model))
        optimizer.load_state_dict(saved)
        assert state_bytes(optimizer) < state_bytes(plain)
        train(Distributed(), resumed, optimizer, range(2, 4))
        assert_close(resumed.state_dict(), unbroken(kind, 4)[0].state_dict())
        hvd.barrier()


def case_one_shard_is_never_saved_as_the_whole_and_the_old_file_stays():
    model, (_kept, folder) = make_model(), shared_folder()
    plain = optim.AdamW(model.parameters())
    optimizer = hvd.DistributedOptimizer(plain, shard=True)
    train(Distributed(), model, optimizer, [0])
    if hvd.rank() == 0:
        (path := folder / "saved").write_text("old")
        for value in (optimizer.state_dict(), Namespace(state=plain.state_dict()), [optimizer]):
            with raises(ValueError, "gather_state_dict"):
                torch.save(value, path)
            with raises(ValueError, "gather_state_dict"):
                pickle.dumps(value)
        with raises(ValueError, "gather_state_dict"):
            optim.AdamW(model.parameters()).load_state_dict(optimizer.state_dict())
    with raises(ValueError, "all ranks"):
        hvd.save_checkpoint(None if hvd.rank() else optimizer.state_dict(), folder / "saved")
    assert (folder / "saved").read_text() == "old"
    hvd.barrier()


def case_broadcasting_a_sharded_state():
    last = hvd.size() - 1
    for source in ("loaded after wrapping", "loaded before", "sharded"):
        model, optimizer = unbroken(optim.AdamW, 2)
        whole, plain = optimizer.state_dict(), optim.AdamW(model.parameters(), 0.5)
        if source == "loaded before" and hvd.rank() == last:
            plain.load_state_dict(whole)
        optimizer = hvd.DistributedOptimizer(plain, shard=True)
        if source == "sharded" or (source == "loaded after wrapping" and hvd.rank() == last):
            optimizer.load_state_dict(whole)
        for step in (2, 3):
            hvd.broadcast_optimizer_state(optimizer, last)
            train(Distributed(), model, optimizer, [step])
        assert_close(model.state_dict(), unbroken(optim.AdamW, 4)[0].state_dict())
        hvd.check_consistency(model, optimizer)


@equals_one_process
def case_a_rank_keeps_and_restores_copies_of_its_shard(setting):
    model = make_model()
    optimizer = setting.wrap(optim.AdamW(model.parameters(), 0.01), model, shard=True)
    train(setting, model, optimizer, [0])
    best = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    twin = copy.deepcopy((model, optimizer))
    train(setting, model, optimizer, [1, 2])
    model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    return [*train(setting, model, optimizer).parameters(), *train(setting, *twin).parameters()]


def case_states_that_have_branched_are_saved_apart():
    (model, optimizer), (_kept, folder) = sharded(), shared_folder()
    train(Distributed(), model, optimizer, [0])
    start, branches = copy.deepcopy(optimizer.state_dict()), []
    for step in (1, 2):
        optimizer.load_state_dict(copy.deepcopy(start))
        train(Distributed(), model, optimizer, [step])
        branches.append(copy.deepcopy(optimizer.state_dict()))
    hvd.save_checkpoint(branches, folder / "saved")
    first, second = (each["state"][0]["exp_avg"] for each in hvd.load_checkpoint(folder / "saved"))
    assert not torch.equal(first, second)
    hvd.barrier()


def case_a_loaded_state_that_is_cleared_stays_so():
    model, optimizer = sharded()
    optimizer.load_state_dict(unbroken(optim.AdamW, 2)[1].state_dict())
    optimizer.state.clear()
    hvd.broadcast_optimizer_state(optimizer, 0)
    train(Distributed(), model, optimizer, range(2))
    assert_close(model.state_dict(), unbroken(optim.AdamW, 2)[0].state_dict())


def case_ranks_may_list_sharded_parameters_in_any_order():
    model = make_model()
    listed = list(model.parameters())[:: -1 if hvd.rank() else 1]
    optimizer = Distributed().wrap(optim.AdamW(listed, 0.01), model, shard=True)
    train(Distributed(), model, optimizer, range(2))
    if whole := optimizer.gather_state_dict():
        expected = unbroken(optim.AdamW, 2)[1].state_dict()["state"]
        assert_close(whole["state"], expected, check_device=False)


@equals_one_process
def case_a_wrapper_around_a_sharded_optimizer_is_broadcast(setting):
    class Forgetful(optim.Optimizer):
        """Like SAM, its state dict lacks the inner optimizer's."""

        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.param_groups, self.step = inner, inner.param_groups, inner.step

    model = make_model()
    inner = setting.wrap(optim.AdamW(model.parameters(), 0.01), model, shard=True)
    train(setting, model, outer := Forgetful(inner), [0])
    if isinstance(setting, Distributed):
        hvd.broadcast_optimizer_state(outer, 0)
    return train(setting, model, outer)


def case_state_that_others_keep_in_a_sharded_optimizer_is_not_dropped():
    model, optimizer = sharded()
    train(Distributed(), model, optimizer, [0])
    for each in model.parameters():
        optimizer.state[each]["slow"] = each.detach().clone()
    with raises(ValueError, "slow"):
        optimizer.state_dict()


@equals_one_process
def case_a_fused_optimizers_state_keeps_the_layout_of_its_parameters(setting):
    weights = []
    for shard in (False, True):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        fused = DEVICE == "cpu" and torch.__version__ >= "2.4"
        plain = optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=fused)
        optimizer = setting.wrap(plain, model, shard=shard)
        for step in range(3):
            optimizer.zero_grad()
            setting.loss(model, step, (3, 2, 2)).backward()
            optimizer.step()
            if isinstance(setting, Distributed):
                whole = hvd.broadcast_object(optimizer.gather_state_dict())
                assert whole["state"][0]["exp_avg"].stride() == model.weight.stride()
                hvd.broadcast_optimizer_state(optimizer, 0)
        weights += model.parameters()
    return weights
