from hpcdl.tensorflow.functions import *  # noqa: F403
