"""Tells the wrapper of `hpcdl submit` that this rank ends because another one stopped.

Such a rank can exit before the one at fault, and must not give the job its exit code.
"""

from __future__ import annotations

import atexit
import contextlib
import os
from pathlib import Path

from hpcdl.runtime import session


@atexit.register
def _tell_wrapper() -> None:
    if session.state[session.Stop].is_known and (file := os.environ.get("HPCDL_VICTIM_FILE")):
        with contextlib.suppress(OSError):
            Path(file).touch()
