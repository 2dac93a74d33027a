"""The transport between hosts without MPI: its threads, and who may be at its other end."""

import pytest

from support import framework_variables
from support.ranks import run_ranks

# Each rank calls its own port with Gloo's greetings, before its peer has been told of it.
STRANGERS = """
import contextlib, socket, struct
from hpcdl.runtime.bootstrap import gloo, gloo_ports

own_sockets, post = gloo_ports.own_sockets, gloo._GlooStore.set
others, ports, strangers = own_sockets(), [], []

def own_port():
    for descriptor, _ in own_sockets() - others:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield own.getsockname()

def post_after_strangers(store, key, value):
    for port in set(own_port()) - set(ports):
        ports.append(port)
        posing = [struct.pack("q", n) for n in range(2) if len(ports) <= 2]
        for greeting in (b"", b"junk" * 99, *posing):
            strangers.append(socket.create_connection(port))
            strangers[-1].sendall(greeting)
    post(store, key, value)

def heard(stranger):
    with contextlib.suppress(OSError):
        return stranger.recv(1 << 20, socket.MSG_DONTWAIT)
    return b""

os.environ["HPCDL_HEARTBEAT_TIMEOUT_SECONDS"] = "2"
gloo._GlooStore.set = post_after_strangers
attempts, gloo._ATTEMPTS = gloo._ATTEMPTS, 1
with raises(hpcdl.InitError, "another program is calling"):
    init()
gloo._ATTEMPTS = attempts
init()  # the stranger wins once more, and then stays silent or sends junk
report(hpcdl.allgather(np.frombuffer(b"private", np.uint8)).tobytes().decode())
report(b"private" in b"".join(map(heard, strangers)))
with raises(socket.timeout):
    socket.create_connection(ports[-1], 0.2)
for stranger in strangers:
    stranger.close()
hpcdl.barrier()
"""
PENDING_TRANSFERS = """
def waiters():
    return sum(thread.name == "hpcdl-gloo" for thread in threading.enumerate())

for first in range(2):  # the receives pend, and then the sends
    values = [np.full(1 if tag % 100 else 20_000, tag * RANK) for tag in range(800)]
    post = hpcdl.send_async if RANK else hpcdl.recv_async
    RANK == first or hpcdl.barrier()
    handles = [post(each, 1 - RANK, tag) for tag, each in enumerate(values)]
    RANK == first and hpcdl.barrier()
    for handle in handles:
        hpcdl.synchronize(handle)
    report([waiters() < 10, all((each == tag).all() for tag, each in enumerate(values))])
wait_until(lambda: waiters() == 0)
hpcdl.barrier()
"""


@pytest.fixture(scope="module")
def reports():
    """One job serves both tests, since most of its time goes to importing torch."""
    source, variables = STRANGERS + PENDING_TRANSFERS, framework_variables("torch")
    return run_ranks(2, source, launcher="gloo", nodes="ab", env=variables).reports


def test_a_stranger_who_poses_as_a_rank_gets_no_data(reports):
    assert [each[:2] for each in reports] == [["private" * 2, False]] * 2


def test_pending_transfers_share_a_few_threads_which_end(reports):
    assert [each[2:] for each in reports] == [[[True, True]] * 2] * 2
