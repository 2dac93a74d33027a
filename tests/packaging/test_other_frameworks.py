"""The wheel that serves PyTorch trains the Keras and MXNet examples, with no rebuild."""

import re
import sysconfig

import pytest

from support import ROOT, framework_variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1900)]

PROGRAM = """
import runpy, sys

sys.path[:0] = {packages!r}
for arguments in {runs!r}:
    sys.argv[1:] = arguments
    runpy.run_path({example!r}, run_name="__main__")
assert sys.modules["hpcdl._core"].__file__.startswith(sys.prefix)
"""


def train(venv, packages, example, *runs):
    """Returns the epochs that ran on two ranks, and the accuracy after each run."""
    program = PROGRAM.format(packages=packages, runs=runs, example=str(ROOT / "examples" / example))
    output = venv.run("hpcdl", "run", "-np", "2", venv.folder / "bin" / "python", "-c", program)
    assert output.count("ranks: 2") == len(runs)
    epochs, accuracies = re.findall(r"epoch (\d+)/", output), re.findall(r"accuracy: (\S+)", output)
    return list(map(int, epochs)), list(map(float, accuracies))


def test_keras_on_tensorflow_trains_and_resumes(from_wheel, tmp_path, monkeypatch):
    for name, value in {**framework_variables("tensorflow"), "KERAS_BACKEND": "tensorflow"}.items():
        monkeypatch.setenv(name, value)
    runs = ([f"--epochs={last}", f"--checkpoint={tmp_path}/digits.keras"] for last in (2, 12))
    epochs, (early, late) = train(
        from_wheel, [sysconfig.get_path("purelib")], "keras_digits.py", *runs
    )
    assert epochs == list(range(1, 13)) and early < late and late >= 0.95


def test_mxnet_trains(from_wheel):
    packages = framework_variables("mxnet")["PYTHONPATH"].split(":")
    epochs, (accuracy,) = train(from_wheel, packages, "mxnet_digits.py", [])
    assert len(epochs) == 15 and accuracy >= 0.95
