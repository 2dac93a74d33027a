"""Horovod's import names for hpcdl. A `.pth` file puts this package's parent on the path."""

from ._installed import yield_to_installed_horovod

if not yield_to_installed_horovod():
    from hpcdl.common import errors
    from hpcdl.horovodrun import HOROVOD_VERSION

    from .runner import run

    __all__ = ["run"]
    __version__ = HOROVOD_VERSION
    errors.stopped_prefix = "Horovod has been shut down: "
