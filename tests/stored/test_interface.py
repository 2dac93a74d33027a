"""A program written for a release keeps working. Commit 8c99ceb wrote v1/interface.json."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from stored import interface

from support import framework_variables

RELEASED = json.loads((Path(__file__).with_name("v1") / "interface.json").read_text())
NEED_THEIR_OWN_PROCESS = {"tensorflow": ("tensorflow", "keras"), "mxnet": ("mxnet",)}


def modules_of(packages):
    return [name for name in RELEASED if name.startswith(tuple(f"hpcdl.{p}" for p in packages))]


def assert_kept(module, now):
    """New parameters and options may come anywhere but ahead of a positional parameter."""
    for name, then in RELEASED[module].items():
        assert name in now, f"{module} has lost {name}"
        kept = now[name][: len(then)] if module != "hpcdl.cli" else sorted({*then} & {*now[name]})
        assert kept == then, f"{module}: {name}"


@pytest.mark.parametrize(
    "module", sorted(RELEASED.keys() - modules_of(("tensorflow", "keras", "mxnet")))
)
def test_names_parameters_and_options_stay(module):
    assert_kept(module, interface.interface_of(module))


@pytest.mark.slow
@pytest.mark.parametrize("framework", NEED_THEIR_OWN_PROCESS)
def test_the_other_front_ends_keep_theirs(framework):
    command = [sys.executable, interface.__file__, *modules_of(NEED_THEIR_OWN_PROCESS[framework])]
    variables = {**os.environ, **framework_variables(framework)}
    answer = subprocess.run(command, env=variables, stdout=subprocess.PIPE, timeout=200, check=True)
    for module, now in json.loads(answer.stdout).items():
        assert_kept(module, now)
