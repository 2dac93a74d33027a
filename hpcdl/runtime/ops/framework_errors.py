"""Raises hpcdl's errors as types that are also a framework's own, which Horovod's scripts catch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from hpcdl.common.errors import StoppedError


@contextlib.contextmanager
def translating(
    framework_error: type[Exception], kinds: Mapping[type[Exception], Callable[[str], Any]]
) -> Iterator[None]:
    """For each of hpcdl's errors, `kinds` has what makes a `framework_error` from the message."""
    try:
        yield
    except framework_error:
        raise
    except tuple(kinds) as error:
        translated = next(kinds[each] for each in type(error).__mro__ if each in kinds)(str(error))
        if isinstance(error, StoppedError):
            translated.rank = error.rank
        raise translated from (error if isinstance(error, ValueError) else None)
