"""horovod.data's loaders behave as Horovod's."""

import sys
import threading

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader

from support import conda_prefix
from support.programs import run_program

# It closes no loader, because Horovod can hang there.
SCRIPT = """
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader

class Loader(BaseDataLoader):
    def __init__(self, fails=False): self.fails = fails
    def __len__(self): return 3
    def _process_batch(self, batch): return 2 * batch
    def _iterate(self):
        yield from range(3)
        if self.fails: raise KeyError("bad batch")

class Ahead(AsyncDataLoaderMixin, Loader): pass

seen = [list(Loader())]
for size in (0, 2, 64):
    loader = Ahead(async_loader_queue_size=size)
    seen += [len(loader), list(loader), list(loader), next(iter(loader)), list(loader)]
for broken in (Ahead(fails=True), BaseDataLoader()):
    try:
        for batch in broken: seen.append(batch)
    except Exception as error: seen.append(type(error).__name__)
open("seen", "w").write(repr(seen))
"""


def test_same_batches_and_errors_as_horovod(tmp_path):
    seen = []
    for python in (conda_prefix("horovod") / "bin" / "python", sys.executable):
        run_program(python, "-c", SCRIPT, cwd=tmp_path)
        seen.append((tmp_path / "seen").read_text())
    assert seen[0] == seen[1]


def test_any_value_is_a_batch_and_closing_ends_the_thread():
    class Loader(AsyncDataLoaderMixin, BaseDataLoader):
        def _iterate(self):
            yield from (None, threading.current_thread(), 1, 2)

    loader = Loader(1)
    first, thread, *_ = iter(loader)
    assert first is None and thread is not threading.current_thread()
    loader.close_async_loader()
    assert not thread.is_alive()
