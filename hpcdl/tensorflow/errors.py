"""hpcdl's errors, also as the `tf.errors` that Horovod's scripts catch."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from hpcdl.runtime import errors

_STOP = re.compile(r"\bhpcdl\.\w+\.errors\.StoppedError: (.*)")


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):
    pass


class FailedPreconditionError(tf.errors.FailedPreconditionError, errors.CollectiveError):
    pass


class MismatchError(FailedPreconditionError, errors.MismatchError):
    pass


class StoppedError(errors.StoppedError, tf.errors.UnknownError):
    def __init__(self, message: str, rank: int | None = None) -> None:
        tf.errors.UnknownError.__init__(self, None, None, message)
        self.rank = rank

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.rank)


@contextlib.contextmanager
def as_tensorflow_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError:
        raise
    except errors.StoppedError as error:
        raise StoppedError(str(error), error.rank) from None
    except errors.MismatchError as error:
        raise MismatchError(None, None, str(error)) from None
    except errors.CollectiveError as error:
        raise FailedPreconditionError(None, None, str(error)) from None
    except ValueError as error:
        raise InvalidArgumentError(None, None, str(error)) from error


@contextlib.contextmanager
def unwrapping_stops() -> Iterator[None]:
    """A graph, and Keras around a layer, raise an error of their own with the text of ours."""
    try:
        yield
    except errors.CollectiveError:
        raise
    except Exception as error:
        in_graph = isinstance(error, tf.errors.UnknownError) and _STOP.search(error.message)
        if in_graph:
            raise StoppedError(in_graph[1]) from error
        cause = error.__context__
        while cause is not None and not isinstance(cause, errors.StoppedError):
            cause = cause.__context__
        if cause is not None and getattr(cause, "message", str(cause)) in str(error):
            raise cause from None
        raise
