"""What the tests share."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HPCDL = [sys.executable, "-m", "hpcdl"]


def require(available, reason):
    """Skips on a user's machine and fails in CI, which must have everything."""
    if available:
        return
    if os.environ.get("HPCDL_TEST_STRICT") == "1":
        pytest.fail(f"CI lacks something: {reason}")
    pytest.skip(reason)


def conda_prefix(name):
    """The environment `mvapich`, `mpich`, `openmpi` or `horovod` that .ci/run installs."""
    prefix = Path(os.environ.get("HPCDL_TEST_PREFIXES", "/opt/hpcdl-ci")) / name
    require((prefix / "bin").is_dir(), f"needs {name} in {prefix} (see docs/development.md)")
    return prefix
