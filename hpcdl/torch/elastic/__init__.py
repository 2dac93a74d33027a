"""Elastic training for PyTorch: `hvd.elastic`."""

from hpcdl.elastic import HostsUpdatedInterrupt, ObjectState, State, StateLostError, retry, run
from hpcdl.torch.elastic import gradients, sampler, state
from hpcdl.torch.elastic.sampler import ElasticSampler
from hpcdl.torch.elastic.state import TorchState

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateLostError",
    "TorchState",
    "run",
    "sampler",
    "state",
]

retry.forget_unfinished_step.append(gradients.forget_unfinished_step)
