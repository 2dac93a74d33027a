"""What to measure: the message from `hpcdl bench` to its ranks."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FLOAT32_BYTES = 4
LEARNING_RATE = 1e-5
MULTI_WORKER = "multiworker"  # TensorFlow's MultiWorkerMirroredStrategy

# The contenders that do not communicate.
COPY = "copy"
NO_COMMUNICATION = "no_communication"


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    batch: int


RESNET = "resnet50"
PACKED_BYTES, PACKED_TENSORS = 100_000_000, 200
MODELS = {
    "wide": Model(layers=6, width=2048, batch=16),
    "deep": Model(layers=100, width=128, batch=32),
}


@dataclass(frozen=True)
class Plan:
    ranks: int
    sizes_bytes: list[int]
    models: list[str]
    trials: int
    trial_seconds: float
    libraries: list[str]  # These share the ranks' processes. The first also coordinates them.
    framework: str = "pytorch"
    device: str = "cpu"

    def save(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Plan:
        return cls(**json.loads((folder / "plan.json").read_text()))
