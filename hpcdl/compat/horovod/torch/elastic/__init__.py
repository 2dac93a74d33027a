from hpcdl.torch.elastic import *  # noqa: F403
