from hpcdl.keras.elastic import *  # noqa: F403
