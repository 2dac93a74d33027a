from hpcdl.tensorflow_ops.compression import *  # noqa: F403
