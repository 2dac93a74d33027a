from hpcdl.mxnet.mpi_ops import *  # noqa: F403
from hpcdl.runtime.api.exports import *  # noqa: F403

from ..common.timeline import start_timeline, stop_timeline  # noqa: F401
