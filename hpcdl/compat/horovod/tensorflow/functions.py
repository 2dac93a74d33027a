from hpcdl.tensorflow_ops.variables import *  # noqa: F403
