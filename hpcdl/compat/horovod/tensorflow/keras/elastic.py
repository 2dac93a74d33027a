from ..._missing import elastic_names

__getattr__ = elastic_names(
    __name__,
    "run",
    "KerasState",
    "CommitStateCallback",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
)
