"""The wheel that serves the pinned torch passes the PyTorch tests on the oldest one too.

The core is built for one Python, so that torch has to be on the Python that runs these tests.
"""

import re
import sysconfig
from pathlib import Path

import pytest

from support import ROOT, conda_prefix, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1900)]


def test_torch_2_1(wheel, make_venv):
    python = conda_prefix("old-torch") / "bin" / f"python{sysconfig.get_python_version()}"
    require(python.exists(), f"needs torch 2.1 on {python}")
    venv = make_venv(python, "--system-site-packages", "--without-pip")
    venv.install(wheel, "pytest-timeout", "pytest-xdist")
    assert venv.folder in Path(venv.evaluate("hpcdl._core", "hpcdl._core.__file__")).parents
    assert venv.evaluate("importlib.metadata as m", "m.version('torch')").startswith("2.1.")
    paths = [ROOT / "tests" / each for each in ("pytorch", "distributed/test_backend.py")]
    paths.append(f"{ROOT}/tests/distributed/test_replacing.py::test_a_torch_that_loads_no_plugins")
    output = venv.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths)
    assert int(re.search(r"(\d+) passed", output)[1]) > 130
