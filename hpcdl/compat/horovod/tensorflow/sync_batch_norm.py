from hpcdl.tensorflow_ops.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
