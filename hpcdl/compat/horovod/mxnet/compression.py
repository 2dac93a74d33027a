from hpcdl.mxnet.compression import *  # noqa: F403
