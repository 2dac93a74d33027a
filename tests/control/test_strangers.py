"""The listeners of a job keep serving it while callers without its secret send them anything."""

import contextlib
import pickle
import queue
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hpcdl.common.errors import InitError
from hpcdl.control import channel, handshake, messages
from hpcdl.control.job_folder import JobFolder
from hpcdl.runtime.bootstrap import rendezvous_server
from hpcdl.runtime.discovery import Launch

from support.training import Training


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def pester(connect, stack, marker):
    with connect() as link, pytest.raises(OSError):
        handshake.introduce(link, b"not the secret", 1)
    for junk in (
        random.Random(0).randbytes(100_000),
        pickle.dumps(Touches(marker)).ljust(200),
        b'{"kind": "Stalled"}\n' * 10,
        b"\xff" * (2 * channel.LONGEST_MESSAGE_BYTES),
    ):
        with connect() as link, contextlib.suppress(ConnectionError):
            link.sendall(junk)
    for _ in range(200):  # silent, and more than a listener lets wait
        stack.enter_context(connect())


def test_the_control_channel(tmp_path):
    with contextlib.ExitStack() as stack:
        training = stack.enter_context(contextlib.closing(Training(tmp_path)))
        training.start("-np 2 --min-np 1 --blacklist-cooldown-range 1 1")
        training.world(2)
        folder = JobFolder(next(tmp_path.glob("tmp/*/secret")).parent)

        def connect():
            link = socket.socket(socket.AF_UNIX)
            link.connect(folder.agent_address())
            return link

        pester(connect, stack, tmp_path / "unpickled")
        training.signal(0)
        assert training.world(2, without=[0]) == [1, 2]
        agent = Path(f"/proc/{training.published()[1]['agent']}/cmdline").read_text()
        assert agent.split("\0")[1:] == ["-m", "hpcdl.launch.agent", ""]  # and no secret
        training.finish(2)
    assert not (tmp_path / "unpickled").exists()


@pytest.fixture
def rendezvous(monkeypatch, tmp_path):
    """Returns a function that is one rank of two, and the address of rank 0."""
    server = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(socket, "create_server", lambda _: server)
    monkeypatch.setenv("HPCDL_PORT", str(server.getsockname()[1]))
    monkeypatch.setenv("HPCDL_KEY_FILE", str(tmp_path / "new" / "key"))
    monkeypatch.setenv("HPCDL_START_TIMEOUT", "60")

    def rank(number, job="job"):
        launch = Launch("test", number, 2, False, job, "127.0.0.1")
        with rendezvous_server.connect(launch) as (store, _):
            return [each.port for each in store.gather(messages.Listening(number))]

    with server:
        yield rank, server.getsockname()


def test_the_rendezvous(rendezvous, tmp_path):
    rank, address = rendezvous
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        first = pool.submit(rank, 0)
        pester(lambda: socket.create_connection(address), stack, tmp_path / "unpickled")
        with pytest.raises(InitError, match=r"turned rank 1 away.*new/key"):
            rank(1, "another job")
        assert rank(1) == first.result() == [0, 1]
    assert not (tmp_path / "unpickled").exists()
    assert (tmp_path / "new" / "key").stat().st_mode & 0o777 == 0o600


def test_a_key_that_others_can_read_is_refused(rendezvous, tmp_path):
    key = tmp_path / "new" / "key"
    key.parent.mkdir()
    key.write_text("x" * 64)
    key.chmod(0o644)
    with pytest.raises(InitError, match="chmod 600"):
        rendezvous[0](1)


def test_a_channel_skips_what_is_no_message_and_hangs_up_on_an_endless_one():
    ours, theirs = socket.socketpair()
    heard = queue.SimpleQueue()
    channel.Channel(ours).listen(heard.put)
    with theirs, pytest.raises(ConnectionError):
        theirs.sendall(b'Welcome!\n\xff\n[1]\n{"kind": "Hello", "b": ' + b"[" * 100_000 + b"\n")
        theirs.sendall(b'{"kind": "Signal", "number": "nine"}\n{"kind": "Heartbeat"}\n')
        theirs.sendall(b"x" * 2 * channel.LONGEST_MESSAGE_BYTES)
    assert [heard.get(timeout=60), heard.get(timeout=60)] == [messages.Heartbeat(), None]
