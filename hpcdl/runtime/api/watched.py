"""What `hpcdl top` and `hpcdl report --job` get from hpcdl's own runtime."""

from __future__ import annotations

import time
from typing import Any

from hpcdl.runtime import session
from hpcdl.runtime.api import timeline


class WatchedRuntime:
    def state(self) -> dict[str, Any] | None:
        if (active := session.active) is None:
            return None
        calls, is_waiting = active.engine.activity()
        place = {"rank": active.rank, "size": len(active.hosts)}
        return {**place, "calls": calls, "is_waiting": is_waiting}

    def record_timeline(self, path: str, seconds: float) -> None:
        with timeline.recording(path):
            time.sleep(seconds)
