"""A listener admits only callers that know the job's secret."""

import contextlib
import random
import socket

import pytest

from hpcdl.control import handshake

SECRET = b"the secret of this job"
TIMEOUT_SECONDS = 30


@pytest.fixture(params=["tcp", "unix"])
def door(request):
    """A listener of the test's own, and a function that connects to it."""
    server = socket.socket(socket.AF_INET if request.param == "tcp" else socket.AF_UNIX)
    server.bind(("127.0.0.1", 0) if request.param == "tcp" else "")
    with contextlib.ExitStack() as stack:

        def connect():
            link = stack.enter_context(socket.socket(server.family))
            link.settimeout(TIMEOUT_SECONDS)
            link.connect(server.getsockname())
            return link

        yield stack.enter_context(contextlib.closing(handshake.Listener(server, SECRET))), connect


def check_that_only_a_member_gets_in(listener, connect):
    link = connect()
    handshake.introduce(link, SECRET, 5)
    rank, other_end = listener.arrivals.get(timeout=TIMEOUT_SECONDS)
    with other_end:
        link.sendall(b"hello")
        assert (rank, handshake.read_exactly(other_end, 5)) == (5, b"hello")
    assert listener.arrivals.empty()


def read_to_the_end(link):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := link.recv(4096):
            received += more
    return received


class Recorder:
    def __init__(self, link):
        self.link, self.sent = link, b""

    def sendall(self, data):
        self.sent += data
        self.link.sendall(data)

    def __getattr__(self, name):
        return getattr(self.link, name)


def test_a_wrong_secret_is_refused(door):
    listener, connect = door
    with pytest.raises(ConnectionError):
        handshake.introduce(connect(), b"another job's secret", 1)
    check_that_only_a_member_gets_in(listener, connect)


def test_garbage_and_silence_get_nothing_but_the_challenge(door):
    listener, connect = door
    for _ in range(20):
        connect()
    for length in (0, 1, 35, 36, 67, 68, 5000):
        link = connect()
        handshake.read_exactly(link, 32)
        link.sendall(random.Random(length).randbytes(length))
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_WR)
        assert read_to_the_end(link) == b""
    check_that_only_a_member_gets_in(listener, connect)


def test_an_introduction_hides_the_secret_and_works_only_once(door):
    listener, connect = door
    recorded = Recorder(connect())
    handshake.introduce(recorded, SECRET, 1)
    listener.arrivals.get(timeout=TIMEOUT_SECONDS)[1].close()
    assert SECRET not in recorded.sent
    link = connect()
    handshake.read_exactly(link, 32)
    link.sendall(recorded.sent)
    assert read_to_the_end(link) == b""
    check_that_only_a_member_gets_in(listener, connect)


def test_a_caller_refuses_a_listener_without_the_secret():
    caller, stranger = socket.socketpair()
    with caller, stranger:
        stranger.sendall(bytes(64))
        with pytest.raises(PermissionError, match="secret"):
            handshake.introduce(caller, SECRET, 1)
