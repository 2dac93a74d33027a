"""What the programs use to fail at a chosen place, and to report."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import hpcdl
from hpcdl.runtime import driver_link


def once(event):
    """True in the first call of the whole job."""
    with contextlib.suppress(FileExistsError):
        Path(f"event.{event}").touch(exist_ok=False)
        return True
    return False


def die(event, rank):
    if hpcdl.rank() == rank and once(event):
        os.kill(os.getpid(), signal.SIGKILL)


def stumble(event, rank):
    """Breaks the world as a death does, but saves starting another process."""
    if hpcdl.rank() == rank and once(event):
        hpcdl.abort(event)
        raise hpcdl.StoppedError(event)


def grow(slots, size):
    """Offers more slots, and returns once the next commit will bring the world to `size`."""
    if hpcdl.rank() == 0:
        Path("hosts.new").write_text(f"localhost:{slots}\n")
        Path("hosts.new").replace("hosts")
    while hpcdl.size() < size and not driver_link.pending_change():
        time.sleep(0.01)


def report(name, value):
    text = json.dumps(value, default=lambda array: array.tolist())
    Path(f"result.{name}.{os.getpid()}").write_text(text)
