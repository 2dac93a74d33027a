"""Times a job from the SIGKILL of a rank to its next step: in hpcdl, and restarted by torchrun."""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcdl.bench.job import BenchError, Launcher, rank_environment


def measure_recovery(
    ranks: int = 4, repeats: int = 3, on_progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Medians in seconds, and `ratio`, by which torchrun takes longer. Raises `BenchError`."""
    if ranks < 2 or repeats < 1:
        raise BenchError("timing a recovery needs at least 2 ranks and 1 repeat")
    launchers = _launchers(ranks)
    samples: dict[str, list[float]] = {name: [] for name in launchers}
    for repeat in range(repeats):
        for name, launcher in launchers.items():  # in turns, so that noise hits both
            on_progress(f"Timing the recovery of {name}: {repeat + 1} of {repeats}")
            samples[name].append(_seconds(launcher, ranks - 1 if name == "hpcdl" else ranks))
    ours, theirs = (statistics.median(samples[name]) for name in ("hpcdl", "torchrun"))
    return {
        "ranks": ranks,
        "hpcdl_seconds": ours,
        "torchrun_seconds": theirs,
        "ratio": theirs / ours,
        "samples": samples,
    }


def _launchers(ranks: int) -> dict[str, Launcher]:
    torchrun = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # The interval is its default since torch 2.4. Before that it looked every 5 s.
    torchrun += ["--monitor-interval=0.1", "--no-python"]
    commands = {
        "hpcdl": ["hpcdl", "run", "-np", str(ranks), "--min-np", str(ranks - 1)],
        "torchrun": torchrun,
    }
    # A checkpoint of the user's own must be neither read nor replaced.
    environment = {**rank_environment(), "HPCDL_ELASTIC_CHECKPOINT": ""}
    return {
        name: Launcher(name, [sys.executable, "-m", *words, sys.executable], environment)
        for name, words in commands.items()
    }


def _seconds(launcher: Launcher, survivors: int) -> float:
    with tempfile.TemporaryDirectory(prefix="hpcdl-bench-") as name:
        folder = Path(name).absolute()
        call = f"main({launcher.name!r}, {str(folder)!r})"
        launcher.probe(f"from hpcdl.bench.worker.studies.recovery import main; {call}")
        resumed = [float(path.read_text()) for path in folder.glob("resumed.*")]
        if len(resumed) != survivors:
            raise BenchError(
                f"under {launcher.name}, {len(resumed)} ranks went on and not {survivors}"
            )
        return max(resumed) - float((folder / "killed").read_text())
