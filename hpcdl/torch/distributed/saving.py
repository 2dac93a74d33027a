"""Recognises the thread of `checkpoint.async_save`, which calls a group while training does."""

from __future__ import annotations

import sys
import threading
import traceback

_MODULES = "torch.distributed.checkpoint."
_THREAD_MODULES = ("threading", "concurrent.futures.thread")
_THREADS = "AsyncCheckpointExecutor"


def is_saving_in_background() -> bool:
    """If so, it returns once earlier saves have ended: all ranks then take them in one order."""
    me = threading.current_thread()
    if me is threading.main_thread():
        return False
    if me.name.startswith(_THREADS):
        threads = threading.enumerate()  # in the order of their starts
        for earlier in threads[: threads.index(me)]:
            if earlier.name.startswith(_THREADS):
                earlier.join()
        return True
    # The thread has no name in older releases, nor where it only starts a process that saves.
    frames = traceback.walk_stack(sys._getframe())
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    outermost = next(each for each in reversed(modules) if each not in _THREAD_MODULES)
    return outermost.startswith(_MODULES)
