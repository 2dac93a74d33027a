from hpcdl.tensorflow.objects import *  # noqa: F403
from hpcdl.tensorflow_ops.broadcasting import *  # noqa: F403
