"""The transport between hosts without MPI."""

import contextlib
import queue
import random
import socket

import pytest

from hpcdl.runtime.tcp import TcpTransport

from support.ranks import run_ranks

LARGE = 9 << 20  # more than a socket holds


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as server:
        caller = socket.create_connection(server.getsockname())
        links = [{1: server.accept()[0]}, {0: caller}]
    with contextlib.ExitStack() as stack:
        ends = [TcpTransport(rank, 2, links[rank], lambda: None) for rank in range(2)]
        for end in ends:
            stack.callback(end.abort)
        yield ends


class Outcomes(queue.SimpleQueue):
    def __call__(self, error=None):
        self.put(error)

    def next(self, count):
        return [self.get(timeout=60) for _ in range(count)]


def test_messages_of_a_tag_stay_in_order_whoever_posts_first(ends):
    chance, done = random.Random(0), Outcomes()
    sizes = [1, 100, 32 << 10, (32 << 10) + 1, 1 << 20]
    posts, pairs = [], []
    for sender in range(2):
        for tag in range(3):
            sent = [chance.randbytes(size) for size in [LARGE, *chance.choices(sizes, k=20)]]
            received = [bytearray(len(each)) for each in sent]
            pairs += zip(sent, received)
            posts.append([(ends[sender].send, 1 - sender, tag, each) for each in sent])
            posts.append([(ends[1 - sender].receive, sender, tag, each) for each in received])
    while posts := list(filter(None, posts)):
        post, peer, tag, data = chance.choice(posts).pop(0)
        post(peer, tag, memoryview(data), done)
    assert set(done.next(2 * len(pairs))) == {None}
    assert all(sent == received for sent, received in pairs)


def test_what_was_sent_outlives_its_sender_and_the_rest_fails(ends):
    sent, received, never = Outcomes(), Outcomes(), Outcomes()
    large, small = bytearray(LARGE), bytearray(3)
    ends[1].receive(0, 1, memoryview(large), received)
    ends[1].receive(0, 2, memoryview(bytearray(1)), never)
    ends[0].send(1, 1, memoryview(b"x" * LARGE), sent)
    ends[0].send(1, 1, memoryview(b"bye"), sent)
    assert sent.next(2) == [None, None]
    ends[0].abort()
    assert never.next(1)[0].startswith("lost rank 0")
    ends[1].receive(0, 1, memoryview(small), received)
    assert (received.next(2), large, small) == ([None, None], b"x" * LARGE, b"bye")
    with pytest.raises(ConnectionError, match="lost rank 0"):
        ends[1].send(0, 1, memoryview(b"?"), never)


def test_pending_operations_take_no_thread_each():
    source = """
        def threads():
            return len(os.listdir("/proc/self/task"))

        init()
        peer, before = 1 - RANK, threads()
        values = [np.full(20_000 if tag % 100 == 0 else 1, tag * RANK) for tag in range(800)]
        if RANK == 0:
            handles = [hpcdl.recv_async(each, peer, tag) for tag, each in enumerate(values)]
        hpcdl.barrier()
        if RANK == 1:
            handles = [hpcdl.send_async(each, peer, tag) for tag, each in enumerate(values)]
        for handle in handles:
            hpcdl.synchronize(handle)
        report([threads() - before, all((each == tag).all() for tag, each in enumerate(values))])
    """
    for more_threads, is_right in run_ranks(2, source, launcher="gloo", nodes="ab").results:
        assert more_threads < 4 and is_right
