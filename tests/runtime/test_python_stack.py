"""Reading a running thread's stack without the GIL never harms it, however its frames churn."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, conda_prefix, require

pytestmark = pytest.mark.slow

LIBRARY = """
#include "process/python_stack.cpp"
extern "C" size_t read_stack(unsigned long thread, char* lines) {
  static hpcdl::python::StackReader reader;
  hpcdl::FixedText text;
  reader.add_stack(thread, "", text);
  return text.view().copy(lines, SIZE_MAX);
}
"""
PROGRAM = """
import ctypes, faulthandler, sys, threading, traceback
faulthandler.enable()
read_stack = ctypes.CDLL("./stack.so").read_stack  # ctypes lets go of the GIL
lines = ctypes.create_string_buffer(1 << 16)

def stack_of(thread):
    size = read_stack(ctypes.c_ulong(thread.ident), lines)
    return lines[:size].decode(errors="replace").splitlines()

def 读𠀀(_):
    ours, theirs = stack_of(threading.current_thread()), traceback.extract_stack()
    assert ours[:-1] == [f'File "{f.filename}", line {f.lineno}, in {f.name}' for f in theirs], ours
list(map(读𠀀, [0]))

def descend(depth):
    return descend(depth - 1) if depth else eval("sum(each for each in range(3))")

def churn():
    while len(stacks) < 2000:
        descend(900)

stacks, busy = [], threading.Thread(target=churn)
sys.setswitchinterval(1e-4)
busy.start()
while busy.is_alive():
    stacks.append(stack_of(busy))
assert max(map(len, stacks)) <= 21
assert sum(any("in churn" in line for line in stack) for stack in stacks) > 1000
"""


def check_reader_in(python, folder):
    compiler = os.environ.get("CXX", "c++")
    require(shutil.which(compiler), "needs a C++ compiler")
    find_headers = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = subprocess.check_output([python, "-c", find_headers], text=True).strip()
    (folder / "stack.cpp").write_text(LIBRARY)
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-I", ROOT / "csrc", "-isystem", headers]
    options = {"cwd": folder, "check": True, "timeout": 120}
    subprocess.run([compiler, *flags, "stack.cpp", "-o", "stack.so"], **options)
    subprocess.run([python, "-c", PROGRAM], **options)


@pytest.mark.parametrize("oldest", [False, True])
def test_the_stack_is_right_and_a_busy_thread_survives(tmp_path, oldest):
    check_reader_in(conda_prefix("horovod") / "bin/python" if oldest else sys.executable, tmp_path)
