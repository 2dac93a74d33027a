"""Reading a running thread's stack without the GIL never harms it, however its frames churn.

TEST_PYTHONS="python3.13 python3.14" adds interpreters, which need nothing but their headers.
"""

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
  static hpcdl::StackReader reader;
  hpcdl::FixedText text;
  reader.add_stack(thread, "", text);
  return text.view().copy(lines, SIZE_MAX);
}
"""
PROGRAM = """
import ctypes, faulthandler, os, signal, sys, tempfile, threading, traceback
faulthandler.enable()
dump = tempfile.TemporaryFile()
faulthandler.register(signal.SIGUSR1, dump)
read_stack = ctypes.CDLL("./stack.so").read_stack  # ctypes lets go of the GIL
lines = ctypes.create_string_buffer(1 << 16)

def stack_of(thread):
    size = read_stack(ctypes.c_ulong(thread.ident), lines)
    return lines[:size].decode(errors="replace").splitlines()

def ä读𠀀(_):
    ours, theirs = stack_of(threading.current_thread()), traceback.extract_stack()
    assert ours[:-1] == [f'File "{f.filename}", line {f.lineno}, in {f.name}' for f in theirs], ours
list(map(ä读𠀀, [0]))

class Model:
    def __init__(self):
        ä读𠀀(0)

def build():
    for _ in range(20):  # once the call is specialized, Python 3.13 puts a frame of its own between
        Model()
build()

def at_depth(depth):
    return at_depth(depth - 1) if depth else stack_of(threading.current_thread())
deep = at_depth(197)
assert len(deep) == 21 and deep[0].endswith("<module>") and deep[8] == "... 180 more calls", deep

def descend(depth):
    return descend(depth - 1) if depth else eval("sum(each for each in range(3))")

def churn():
    while len(stacks) < 1000:
        descend(900)

stacks, busy = [], threading.Thread(target=churn)
sys.setswitchinterval(1e-4)
busy.start()
while busy.is_alive():
    stacks.append(stack_of(busy))
assert max(map(len, stacks)) <= 21
assert sum(any("in churn" in line for line in stack) for stack in stacks) > 500

signal.raise_signal(signal.SIGUSR1)
assert b"in <module>" in os.pread(dump.fileno(), 1000, 0)
"""


def check_reader_in(python, folder):
    compiler = os.environ.get("CXX", "c++")
    require(shutil.which(compiler), "needs a C++ compiler")
    find_headers = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = subprocess.check_output([python, "-c", find_headers], text=True).strip()
    (folder / "stack.cpp").write_text(LIBRARY)
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-I", ROOT / "csrc", "-isystem", headers]
    options = {"cwd": folder, "check": True, "timeout": 120}
    subprocess.run([compiler, *flags, "-Wall", "-Wextra", "stack.cpp", "-o", "stack.so"], **options)
    subprocess.run([python, "-c", PROGRAM], **options)


@pytest.mark.parametrize("python", ["this", "oldest", *os.environ.get("TEST_PYTHONS", "").split()])
def test_the_stack_is_right_and_a_busy_thread_survives(tmp_path, python):
    if python == "oldest":
        python = conda_prefix("horovod") / "bin" / "python"
    check_reader_in(sys.executable if python == "this" else python, tmp_path)
