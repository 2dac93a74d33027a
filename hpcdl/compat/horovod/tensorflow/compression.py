from hpcdl.tensorflow.compression import *  # noqa: F403
