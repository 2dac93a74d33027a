"""A store for ranks that are threads."""

import functools
import threading

from hpcdl.control.store import Store, StoreServer


def connected_stores(size):
    lock = threading.Lock()
    server = StoreServer(size, lambda gathered: [store.deliver(gathered) for store in stores])

    def contribute(rank, entry):
        with lock:
            server.add(rank, entry)

    stores = [Store(rank, size, functools.partial(contribute, rank)) for rank in range(size)]
    return stores
