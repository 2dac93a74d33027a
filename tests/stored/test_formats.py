"""What users stored with a release opens whole. Commit 8c99ceb wrote v1/, which never changes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from stored import training

import hpcdl
import hpcdl.torch as hvd
from hpcdl.cluster.sites.profiles import load_site

from support import HPCDL, framework_variables

V1 = Path(__file__).with_name("v1")
BATCHES = torch.arange(32).split(training.BATCH_OF_TWO_RANKS)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1", symlinks=True))
    hpcdl.init()
    yield
    hpcdl.shutdown()


def trained(model, optimizer, start=0):
    for number in range(start, len(BATCHES)):
        training.one_pass(model, optimizer, number, BATCHES[number])
    return model


def assert_as_if_unbroken(model):
    torch.testing.assert_close(model.state_dict(), trained(*training.make()).state_dict())


def test_a_site_profile_means_what_it_meant():
    site = load_site(str(V1 / "site.toml"), Path.cwd(), {}).site
    then = json.loads((V1 / "site-show.json").read_text())
    now = json.loads(msgspec.json.encode(site))
    assert {key: now[key] for key in then} == then


def test_a_pickled_checkpoint():
    state = hpcdl.load_checkpoint("checkpoint.pkl")
    assert (state["step"], state["weights"].tolist()) == (2, [0, 1, 2])


def test_a_torch_checkpoint_resumes():
    state, (model, optimizer) = hvd.load_checkpoint("checkpoint.pt"), training.make()
    optimizer = training.distributed(model, optimizer)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_as_if_unbroken(trained(model, optimizer, start=4))


def test_pickled_optimizers_keep_their_state_and_options():
    model, optimizer, with_options = torch.load("optimizers.pt", weights_only=False)
    assert_as_if_unbroken(trained(model, optimizer, start=4))
    assert optimizer.backward_passes_per_step == training.PASSES

    assert with_options.process_set.ranks == [0] and with_options.op == hvd.Sum
    hvd.add_process_set(with_options.process_set, members_only=True)
    bias = with_options.param_groups[0]["params"][1]
    (bias * 0.1).sum().backward()
    with_options.step()
    assert bias.item() == pytest.approx(0.4, abs=1e-4)


def test_an_elastic_state_resumes_inside_an_accumulation():
    assert_as_if_unbroken(training.elastic_training(len(BATCHES)))


@pytest.mark.slow
def test_a_keras_state_resumes_inside_an_accumulation():
    program = """
import os, numpy, hpcdl, training
hpcdl.init()
resumed = training.keras_training(8)
os.remove("elastic-keras.state")
unbroken = training.keras_training(8)
assert resumed.optimizer.iterations.numpy() == 4  # the file has counted passes
for kind in (lambda model: model.weights, lambda model: model.optimizer.variables):
    for got, wanted in zip(kind(resumed), kind(unbroken), strict=True):
        numpy.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-5, err_msg=got.path)
"""
    shutil.copy(training.__file__, ".")
    variables = {**os.environ, **framework_variables("tensorflow"), "KERAS_BACKEND": "torch"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0 and "resuming from" in result.stderr, result.stderr


def test_a_timeline_gives_the_report_that_it_gave():
    command = [*HPCDL, "report", "--json", "timeline.json"]
    now = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
    assert now["operations"] == now["operations_with_arrivals"] == 2
    assert now["seconds"] == {"computing": 0.001888, "waiting": 9.3e-05, "transferring": 0.010471}
