"""`import horovod.keras as hvd` gives the objects of `hpcdl.keras`."""

from hpcdl.keras import *  # noqa: F403
from hpcdl.runtime.api.namespaces import add_submodules

add_submodules(__name__, {"callbacks": "hpcdl.keras.callbacks", "elastic": "hpcdl.keras.elastic"})
