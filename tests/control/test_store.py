"""The store's rounds, and Gloo's keys in them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcdl.common.errors import InitError
from hpcdl.control.messages import Problem
from hpcdl.control.store import Store, StoreServer
from hpcdl.runtime.bootstrap.gloo_keys import KeyExchange

from support.stores import connected_stores

pytestmark = pytest.mark.timeout(60)


def test_a_round_that_has_arrived_outlasts_the_loss_of_a_rank():
    def broadcast(gathered):
        store.deliver(gathered)
        store.cancel("rank 1 has left")

    server = StoreServer(1, broadcast)
    store = Store(0, 1, lambda entry: server.add(0, entry))
    assert store.gather(Problem("mine")) == [Problem("mine")]
    with pytest.raises(InitError, match="rank 1 has left"):
        store.gather(None)


def test_a_rank_whose_gloo_fails_before_it_sets_its_key_holds_nobody_up():
    def be_rank(store):
        failed, next_attempt = KeyExchange(store), KeyExchange(store)
        if store.rank != 1:
            with pytest.raises(ConnectionError, match="no device"):
                failed.set(str(store.rank), b"address")
        problem = failed.conclude("no device" if store.rank == 1 else "its echo")
        next_attempt.set(str(store.rank), b"address %d" % store.rank)
        return problem, next_attempt.get("1"), next_attempt.conclude(None)

    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(be_rank, connected_stores(3))) == [("no device", b"address 1", None)] * 3
        )
