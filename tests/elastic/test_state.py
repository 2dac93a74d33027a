"""States and samplers in this process, as a world of one."""

import copy
import errno
import os
import random
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import hpcdl
import hpcdl.torch as hvd
from hpcdl import elastic
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.training import preemption
from hpcdl.torch.elastic import state as handlers


@pytest.fixture(autouse=True)
def world_of_one():
    hpcdl.init()
    yield
    hpcdl.shutdown()


def run(state, train=lambda state: None):
    return elastic.run(train)(state)


def trained_state(**values):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    state = hvd.elastic.TorchState(model, optimizer, **values)
    step(state)
    return state


def step(state):
    state.optimizer.zero_grad()
    state.model(torch.randn(4, 2)).exp().sum().backward()
    state.optimizer.step()


def contents(state):
    return copy.deepcopy([state.model.state_dict(), state.optimizer.state_dict()["state"]])


@pytest.mark.parametrize(("used", "size"), [(0, 1), (0, 3), (7, 4), (9, 5), (10, 2), (12, 2)])
def test_the_sampler_deals_what_remains(monkeypatch, used, size):
    order = list(range(10))
    random.Random(5 + 2).shuffle(order)
    shares = []
    for rank in range(size):
        monkeypatch.setattr(lifecycle, "size", lambda: size)
        monkeypatch.setattr(lifecycle, "rank", lambda rank=rank: rank)
        sampler = hvd.elastic.ElasticSampler(range(10), seed=5)
        sampler.load_state_dict({"epoch": 2, "processed_num": used})
        shares.append(list(sampler))
        assert len(sampler) == len(shares[-1]) == -(-len(order[used:]) // size)
    dealt = [index for turn in zip(*shares) for index in turn]
    assert dealt == (order[used:] * size)[: sampler.total_size]


def test_set_epoch_starts_afresh_unless_it_is_resuming():
    sampler = elastic.ElasticSampler(range(4), shuffle=False)
    sampler.load_state_dict({"epoch": 1, "processed_num": 3})
    sampler.set_epoch(1)
    assert list(sampler) == [3]
    sampler.set_epoch(1)
    assert list(sampler) == [0, 1, 2, 3]


def test_changes_in_place_are_undone_each_time():
    state = elastic.ObjectState(history=[1], weights=np.zeros(2))
    state.untracked = 0
    for _ in range(2):
        state.history.append(2)
        state.weights += 1
        state.untracked += 1
        state.restore()
        assert state.history == [1] and not state.weights.any()
    assert state.untracked == 2


def test_a_commit_survives_restores_and_allocates_nothing_new():
    scale = torch.nn.Parameter(torch.ones(1))
    state = trained_state(scale=scale)
    state.commit()
    committed, copies = contents(state), state.commit_contents()["objects"]["model"][0]
    for _ in range(2):
        step(state)
        scale.data += 1
        state.optimizer.add_param_group({"params": [scale]})
        state.restore()
        torch.testing.assert_close(contents(state), committed, rtol=0, atol=0)
        assert state.scale is scale and scale == 1 and len(state.optimizer.param_groups) == 1
    state.commit()
    again = state.commit_contents()["objects"]["model"][0]
    assert again["0.weight"].data_ptr() == copies["0.weight"].data_ptr()


def test_plain_values_beside_a_model_come_back_as_they_were():
    state = trained_state(seen=Counter("aab"), loss=None)
    state.loss = state.model[0].weight.sum()
    with torch.inference_mode():
        state.commit()
    state.commit()
    state.restore()
    assert state.seen == {"a": 2, "b": 1} and state.loss == state.model[0].weight.sum()


def test_assigning_a_model_rebinds_and_saves_it():
    state, other = trained_state(), torch.nn.Linear(1, 1)
    weight = other.weight.item()
    state.model = other
    other.weight.data += 1
    state.restore()
    assert state.model is other and other.weight.item() == weight


def test_a_programs_own_handler_comes_first(monkeypatch, tmp_path):
    calls = []

    class Noting(handlers.StateHandler):
        save, restore, sync = (lambda _, n=n: calls.append(n) for n in ("save", "restore", "sync"))

    monkeypatch.setattr(handlers, "_registry", handlers.get_handler_registry())
    handlers.set_handler_registry([(torch.nn.Linear, Noting), *handlers.get_handler_registry()])
    state = hvd.elastic.TorchState(torch.nn.Linear(1, 1))
    state.sync()
    state.restore()
    assert calls == ["sync", "save", "restore"]
    state.keep_on_disk(tmp_path / "state")
    with pytest.raises(ValueError, match="Noting needs commit_contents"):
        run(state)


def test_an_interrupt_keeps_the_live_state_and_other_errors_propagate():
    state, calls = elastic.ObjectState(step=0), []
    state.register_reset_callbacks([lambda: calls.append("first"), lambda: calls.append("second")])

    def train(state):
        state.step += 1
        if state.step == 1:
            raise elastic.HostsUpdatedInterrupt(False)
        return state.step

    assert run(state, train) == 2 and calls == ["first", "second"]
    with pytest.raises(ZeroDivisionError):
        run(state, lambda state: 1 / 0)


def test_the_file_holds_the_last_commit_of_a_finished_run(tmp_path):
    def train(state):
        for _ in range(2):
            step(state)
            state.epoch += 1
            state.commit()

    first, second = trained_state(epoch=0), trained_state(epoch=0)
    for state in (first, second):
        state.keep_on_disk(tmp_path / "state")
    run(first, train)
    run(second)
    torch.testing.assert_close(contents(second), contents(first), rtol=0, atol=0)
    assert second.epoch == 2


@pytest.mark.parametrize("is_in_the_state", [True, False])
def test_a_group_that_training_added_comes_back_in_a_new_process(tmp_path, is_in_the_state):
    def with_frozen_body():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.PReLU())
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model[1].parameters()))
        state = hvd.elastic.TorchState(model, optimizer)
        state.keep_on_disk(tmp_path / "state")
        return state

    def thaw(state):
        body = state.model[0] if is_in_the_state else torch.nn.Linear(1, 1)
        state.optimizer.add_param_group({"params": [body.weight.requires_grad_(), body.bias]})
        state.optimizer.param_groups[1]["lr"] = 0.5
        step(state)
        state.commit()

    first, second = with_frozen_body(), with_frozen_body()
    run(first, thaw)
    if not is_in_the_state:
        with pytest.raises(ValueError, match="has 2 parameter groups, and this rank's has 1"):
            run(second)
        return
    run(second)
    for state in (first, second):
        torch.manual_seed(0)
        step(state)
    torch.testing.assert_close(contents(second), contents(first), rtol=0, atol=0)
    assert [each.requires_grad for each in second.model[0].parameters()] == [True, False]


def test_a_second_state_does_not_resume_from_the_firsts_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCDL_ELASTIC_CHECKPOINT", str(tmp_path / "state"))
    for trial in (1, 2):
        assert run(elastic.ObjectState(trial=trial), lambda state: state.trial) == trial
    assert sorted(path.name for path in tmp_path.iterdir()) == ["state", "state.2"]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (None, "damaged or of another kind"),
        ({"step": 3}, "a checkpoint of another kind"),
        ({"hpcdl_elastic_state": 2}, "has format 2, and this hpcdl reads 1"),
        (
            {"hpcdl_elastic_state": 1, "size": 1, "contents": {"values": {"a": 1}, "objects": {}}},
            "differ in a, step",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_left_alone(tmp_path, saved, words):
    path, state = tmp_path / "state", elastic.ObjectState(step=0)
    path.write_bytes(b"half") if saved is None else hpcdl.save_checkpoint(saved, path)
    before = path.read_bytes()
    state.keep_on_disk(path, 0)
    with pytest.raises(ValueError, match=words):
        run(state, elastic.State.commit)
    assert path.read_bytes() == before


def test_training_goes_on_while_the_file_cannot_be_written(tmp_path):
    folder, state = tmp_path / "folder", elastic.ObjectState(step=0)
    state.keep_on_disk(folder / "state", 0)

    def train(state):
        folder.rmdir()
        folder.touch()
        with pytest.warns(UserWarning, match="the job goes on, but .* is stale"):
            state.commit()
        folder.unlink()

    run(state, train)
    assert (folder / "state").exists()


@pytest.mark.parametrize("is_warned", [False, True])
def test_a_full_disk_at_the_last_write_loses_no_training(tmp_path, monkeypatch, is_warned):
    state = elastic.ObjectState(step=0)
    state.keep_on_disk(tmp_path / "state")

    def train(state):
        state.step = 1
        state.commit()
        monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        monkeypatch.setattr(preemption, "job_was_warned", lambda: is_warned)
        state.step = 2
        state.commit()
        return state.step

    with pytest.warns(UserWarning, match="is stale: .* No space"):
        if is_warned:
            monkeypatch.setattr(preemption, "ask_for_requeue", requeue := mock.Mock())
            with pytest.raises(SystemExit, match="0"):
                run(state, train)
            requeue.assert_called_once()
        else:
            assert run(state, train) == 2
    assert hpcdl.load_checkpoint(tmp_path / "state")["contents"]["values"] == {"step": 1}
    assert os.listdir(tmp_path) == ["state"]


def test_a_state_that_does_not_pickle_is_refused_before_training(tmp_path):
    state = elastic.ObjectState(reference=weakref.ref(tmp_path.__class__))
    state.keep_on_disk(tmp_path / "state")
    with pytest.raises(ValueError, match="cannot pickle"):
        run(state, lambda state: pytest.fail("it trained"))


def test_what_cannot_be_kept_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"state\.batches cannot be copied"):
        elastic.ObjectState(batches=(each for each in ()))
    with pytest.raises(ValueError, match="attribute 'commit'"):
        elastic.ObjectState(commit=1)
    with pytest.raises(ValueError, match="parts mixes"):
        hvd.elastic.TorchState(parts=[torch.nn.Linear(1, 1), 3])
    with pytest.raises(TypeError, match="must be an elastic state"):
        run({})

    class Own(elastic.ObjectState):
        def save(self):
            super().save()

    state = Own()
    state.keep_on_disk(tmp_path / "state")
    with pytest.raises(ValueError, match=r"Own has its own save\(\)"):
        run(state)
