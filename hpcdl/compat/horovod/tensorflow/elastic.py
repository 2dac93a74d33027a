from hpcdl.tensorflow.elastic import *  # noqa: F403
