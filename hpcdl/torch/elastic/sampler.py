"""The elastic sampler, for a `DataLoader`."""

from __future__ import annotations

from torch.utils.data import Sampler

from hpcdl.elastic.sampler import IndexSampler


class ElasticSampler(IndexSampler, Sampler[int]):
    """Like `DistributedSampler`, but after a change of ranks it deals only the unused samples.

    Give it to the state, and call `record_batch()` after each batch.
    """
