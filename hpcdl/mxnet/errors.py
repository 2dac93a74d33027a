"""hpcdl's errors, also as the `MXNetError` that Horovod's scripts catch."""

from __future__ import annotations

from functools import partial

from mxnet.base import MXNetError

from hpcdl.common import errors
from hpcdl.runtime.ops.framework_errors import translating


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


_KINDS: dict[type[Exception], type] = {
    ValueError: InvalidArgumentError,
    errors.CollectiveError: CollectiveError,
    errors.MismatchError: MismatchError,
    errors.StoppedError: StoppedError,
    errors.StalledError: StalledError,
}
as_mxnet_errors = partial(translating, MXNetError, _KINDS)
