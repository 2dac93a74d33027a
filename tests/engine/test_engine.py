"""Builds the engine's C++ tests under the sanitizers, and runs each in a process of its own."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, require

SANITIZERS = {"asan": "address,undefined", "tsan": "thread"}
TESTS = [
    name
    for source in sorted(Path(__file__).parent.glob("*_test.cpp"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "TSAN_OPTIONS": "halt_on_error=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1900)]


def run(*command, timeout=1800):
    return subprocess.run(
        command,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


def check(*command, **options):
    result = run(*command, **options)
    if result.returncode != 0:
        pytest.fail(f"exit code {result.returncode}:\n{result.stdout}", pytrace=False)
    return result.stdout


def working_prefix(sanitizer, folder):
    """The words to put before a sanitized program, found by trying an empty one."""
    compiler = os.environ.get("CXX", "c++")
    require(shutil.which(compiler), "needs a C++ compiler")
    source, program = folder / "empty.cpp", folder / "empty"
    source.write_text("int main() {}\n")
    result = run(compiler, f"-fsanitize={sanitizer}", source, "-o", program)
    require(result.returncode == 0, f"cannot compile with -fsanitize={sanitizer}: {result.stdout}")
    # Older sanitizers crash at random where the kernel randomises addresses widely.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if shutil.which("setarch") and run(*fixed_addresses, program).returncode == 0:
        return fixed_addresses
    result = run(program)
    require(result.returncode == 0, f"-fsanitize={sanitizer} does not run here: {result.stdout}")
    return []


@pytest.fixture(scope="module", params=SANITIZERS)
def engine_tests(request, tmp_path_factory):
    sanitizer = SANITIZERS[request.param]
    require(shutil.which("cmake", path=ENVIRONMENT["PATH"]), "needs cmake")
    prefix = working_prefix(sanitizer, tmp_path_factory.mktemp("probe"))
    folder = ROOT / "build" / f"engine-{request.param}"
    # Another compiler's new warnings should not fail a user's run.
    strict = os.environ.get("HPCDL_TEST_STRICT") == "1"
    options = [f"-DHPCDL_SANITIZER={sanitizer}", f"-DHPCDL_WERROR={strict}"]
    check("cmake", "-S", ROOT, "-B", folder, *options)
    check("cmake", "--build", folder, "--parallel", str(min(len(os.sched_getaffinity(0)), 8)))
    return [*prefix, folder / "tests" / "engine" / "engine_tests"]


@pytest.mark.parametrize("name", TESTS)
def test_engine(engine_tests, name):
    assert f"passed {name}" in check(*engine_tests, name, timeout=240)
