"""Training that goes on when ranks are lost or added, for any array type."""

from hpcdl.elastic.errors import HostsUpdatedInterrupt, StateLostError
from hpcdl.elastic.retry import run, run_fn
from hpcdl.elastic.sampler import IndexSampler as ElasticSampler
from hpcdl.elastic.state import ObjectState, State

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateLostError",
    "run",
    "run_fn",
]
