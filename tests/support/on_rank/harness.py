"""What a rank started by `run_ranks` can import. It avoids pytest, which is slow to load."""

import contextlib
import faulthandler
import json
import os
import time
from pathlib import Path

_RANK_VARIABLES = ("TEST_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
RANK = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
SIZE = int(os.environ["TEST_SIZE"])
NODES = os.environ["TEST_NODES"]
FOLDER = Path(os.environ["TEST_FOLDER"])

_DEADLINE = time.monotonic() + int(os.environ["TEST_TIMEOUT"])


def _show_stacks_at_deadline():
    faulthandler.dump_traceback_later(max(1, _DEADLINE - time.monotonic()), exit=True)


faulthandler.enable()
_show_stacks_at_deadline()
# A child has no watchdog thread, and would wait for it at a regular exit.
os.register_at_fork(
    before=faulthandler.cancel_dump_traceback_later, after_in_parent=_show_stacks_at_deadline
)
if NODES:
    os.environ["HPCDL_HOSTNAME"] = NODES[RANK]
if "TEST_OWN_NCCL_HOST" in os.environ:  # lets ranks share a GPU under NCCL
    os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def init(**options):
    """`hpcdl.init()`. Under the launcher "sockets" it returns the transport that it made."""
    import hpcdl

    if os.environ["TEST_LAUNCHER"] == "sockets":
        from socket_transport import SocketTransport

        options["transport"] = SocketTransport(RANK, SIZE, FOLDER)
    hpcdl.init(**options)
    return options.get("transport")


def report(value):
    """Hands a value to the test, as JSON. Arrays and tensors become lists."""
    with open(FOLDER / f"reports.{RANK}", "a") as file:
        file.write(json.dumps(value, default=lambda array: array.tolist()) + "\n")


def outcome(function, *arguments, **options):
    """The result, or the exception as "Type: message"."""
    try:
        return function(*arguments, **options)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def raises(kind, *phrases):
    try:
        yield
    except kind as error:
        for phrase in phrases:
            assert phrase in str(error), f"{phrase!r} is not in {str(error)!r}"
    else:
        raise AssertionError(f"did not raise {kind.__name__}")


def wait_until(condition):
    while not condition():
        time.sleep(0.002)


def announce(event):
    """With `wait_for`, orders the ranks without hpcdl's help."""
    (FOLDER / f"event.{event}").touch()


def wait_for(*events):
    wait_until(lambda: all((FOLDER / f"event.{event}").exists() for event in events))
