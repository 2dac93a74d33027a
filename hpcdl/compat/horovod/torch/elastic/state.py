from hpcdl.torch.elastic.state import *  # noqa: F403
