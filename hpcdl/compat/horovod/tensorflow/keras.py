"""`import horovod.tensorflow.keras as hvd` gives the objects of `hpcdl.tensorflow.keras`."""

from hpcdl.runtime.api.namespaces import add_submodules
from hpcdl.tensorflow.keras import *  # noqa: F403

add_submodules(__name__, {"callbacks": "hpcdl.keras.callbacks", "elastic": "hpcdl.keras.elastic"})
