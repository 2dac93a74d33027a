from hpcdl.tensorflow.objects import *  # noqa: F403
from hpcdl.tensorflow_ops.variables import *  # noqa: F403
