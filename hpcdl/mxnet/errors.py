"""hpcdl's errors, also as the `MXNetError` that Horovod's scripts catch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mxnet.base import MXNetError

from hpcdl.common import errors


class InvalidArgumentError(MXNetError, ValueError):
    pass


class CollectiveError(MXNetError, errors.CollectiveError):
    pass


class MismatchError(CollectiveError, errors.MismatchError):
    pass


class StoppedError(CollectiveError, errors.StoppedError):
    pass


class StalledError(StoppedError, errors.StalledError):
    pass


@contextlib.contextmanager
def as_mxnet_errors() -> Iterator[None]:
    try:
        yield
    except MXNetError:
        raise
    except errors.StoppedError as error:
        kind = StalledError if isinstance(error, errors.StalledError) else StoppedError
        stopped = kind(str(error))
        stopped.rank = error.rank
        raise stopped from None
    except errors.MismatchError as error:
        raise MismatchError(str(error)) from None
    except errors.CollectiveError as error:
        raise CollectiveError(str(error)) from None
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from error
