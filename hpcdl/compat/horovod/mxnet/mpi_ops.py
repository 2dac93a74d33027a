from hpcdl.mxnet.collectives import *  # noqa: F403
from hpcdl.runtime.api.exports import *  # noqa: F403

from ..common.timeline import start_timeline, stop_timeline  # noqa: F401
