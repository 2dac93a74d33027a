from ..._missing import elastic_names

__getattr__ = elastic_names(
    __name__,
    "TorchState",
    "StateHandler",
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "get_handler_registry",
    "set_handler_registry",
)
