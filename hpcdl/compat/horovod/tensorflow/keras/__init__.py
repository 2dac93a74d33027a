"""`import horovod.tensorflow.keras as hvd` gives the objects of `hpcdl.tensorflow.keras`."""

from hpcdl.tensorflow import keras as _front_end
from hpcdl.tensorflow.keras import *  # noqa: F403

from ...common.timeline import start_timeline, stop_timeline

__all__ = ["start_timeline", "stop_timeline"]
__all__ += _front_end.__all__
