"""Saved models name this module, and tf-keras imports it to load them."""

from hpcdl.tensorflow_ops.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
