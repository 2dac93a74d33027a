from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.torch.collectives import *  # noqa: F403
from hpcdl.torch.compression import Compression  # noqa: F401

from ..common.timeline import start_timeline, stop_timeline  # noqa: F401
