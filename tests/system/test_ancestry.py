"""What can be seen of the processes above this one."""

import os
import subprocess
import sys
from pathlib import Path

from hpcdl.system import ancestry


def test_a_child_has_this_process_above_it_and_its_first_variables():
    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"NAME": "a=b"}, **pipes) as child:
        child.stdout.readline()
        assert list(ancestry.ancestors(child.pid)) == [os.getpid(), *ancestry.ancestors()]
        assert ancestry.first_environment(child.pid) == {"NAME": "a=b"}
        child.communicate(b"\n", timeout=60)


def test_a_process_that_is_hidden_has_no_ancestors_and_no_variables():
    hidden = int(Path("/proc/sys/kernel/pid_max").read_text()) + 1
    assert list(ancestry.ancestors(hidden)) == []
    assert ancestry.first_environment(hidden) == ancestry.first_environment(0) == {}
