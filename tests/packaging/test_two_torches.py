"""One wheel passes the PyTorch tests on the newest and the oldest torch.

The core is built for one Python, so both torches have to be on the Python that runs these tests.
"""

import re
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from support import ROOT, conda_prefix, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def passes(venv, torch_version, *tests):
    assert venv.folder in Path(venv.evaluate("hpcdl._core", "hpcdl._core.__file__")).parents
    assert venv.evaluate("importlib.metadata as m", "m.version('torch')").startswith(torch_version)
    paths = [ROOT / "tests" / each for each in tests]
    output = venv.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths)
    return int(re.search(r"(\d+) passed", output)[1])


def test_the_pinned_torch(wheel, make_venv):
    venv = make_venv(sys.executable).install("--no-deps", wheel)
    # A folder named in a .pth file comes last, and its own .pth files are not read. So this lends
    # torch and pytest, but not the editable hpcdl.
    packages = Path(venv.evaluate("sysconfig", "sysconfig.get_path('purelib')"))
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    assert passes(venv, torch.__version__.split("+")[0], "pytorch") > 100


def test_torch_2_1(wheel, make_venv):
    python = conda_prefix("old-torch") / "bin" / f"python{sysconfig.get_python_version()}"
    require(python.exists(), f"needs torch 2.1 on {python}")
    venv = make_venv(python, "--system-site-packages").install(
        wheel, "pytest-timeout", "pytest-xdist"
    )
    assert passes(venv, "2.1.", "pytorch", "distributed/test_backend.py") > 130
