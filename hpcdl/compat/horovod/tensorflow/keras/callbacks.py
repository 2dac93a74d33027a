from hpcdl.keras.callbacks import *  # noqa: F403
