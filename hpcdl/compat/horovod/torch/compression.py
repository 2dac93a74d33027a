from hpcdl.torch.compression import *  # noqa: F403
