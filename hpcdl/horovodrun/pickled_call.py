"""Carries a call to the ranks, and their results back, through a private folder."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import cloudpickle

from hpcdl.horovodrun.ranks import RANK_VARIABLE


@dataclass(frozen=True)
class PickledCall:
    folder: Path

    def save(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        with (self.folder / "call").open("wb") as file:
            pickle.dump((sys.prefix, sys.path), file)
            cloudpickle.dump((function, args, kwargs), file)

    def command(self, python: str) -> list[str]:
        program = f"import sys, {__name__} as module; module.run_on_rank(sys.argv.pop())"
        return [python, "-c", program, str(self.folder)]

    def result(self, rank: int) -> Any:
        try:
            content = (self.folder / f"result.{rank}").read_bytes()
        except FileNotFoundError:
            raise RuntimeError(f"rank {rank} exited before its function returned") from None
        return pickle.loads(content)


def run_on_rank(folder: str) -> None:
    home = Path(folder).absolute()
    with (home / "call").open("rb") as file:
        # The function may refer to modules beside the caller's script.
        prefix, path = pickle.load(file)
        if prefix == sys.prefix:
            sys.path[:] = path
        else:
            sys.path += [entry for entry in path if entry not in sys.path]
        function, args, kwargs = pickle.load(file)
    result = cloudpickle.dumps(function(*args, **kwargs))
    # Read last, since ranks change in an elastic job.
    (home / f"result.{os.environ[RANK_VARIABLE]}").write_bytes(result)
