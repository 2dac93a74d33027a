"""What to measure: the message from `hpcdl bench` to its ranks."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

FLOAT32_BYTES = 4
LEARNING_RATE = 1e-5
MULTI_WORKER = "multiworker"  # TensorFlow's MultiWorkerMirroredStrategy
BACKEND = "hpcdl_backend"  # torch.distributed on hpcdl

# The contenders that do not communicate.
COPY = "copy"
NO_COMMUNICATION = "no_communication"
BARRIER = "barrier"  # It only waits for the other ranks, once a step.

COLLECTIVES = ("allgather", "broadcast", "alltoall", "reducescatter")
SUMS = ("float32", "bfloat16", "float16")
ADASUM = "adasum"


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    batch: int


RESNET, GPT = "resnet50", "distilgpt2"
PACKED_BYTES, PACKED_TENSORS = 100_000_000, 200
MODELS = {
    "wide": Model(layers=6, width=2048, batch=16),
    "deep": Model(layers=100, width=128, batch=32),
}


class Pace(NamedTuple):
    trials: int
    trial_seconds: float
    race_seconds: float | None  # A case of slow calls has fewer trials, to end in about this time.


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
    race_seconds: float | None = None
    parts: list[str] = field(default_factory=list)
    part_sizes_bytes: list[int] = field(default_factory=list)

    @property
    def pace(self) -> Pace:
        return Pace(self.trials, self.trial_seconds, self.race_seconds)

    @property
    def cases(self) -> int:
        """How many records with a `case` the ranks will write."""
        sizes = len(self.part_sizes_bytes)
        of_part = {"collectives": len(COLLECTIVES) * sizes, "reductions": sizes}
        extra = sum(of_part.get(part, 1) for part in self.parts)
        return len(self.sizes_bytes) + len(self.models) + extra

    def save(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Plan:
        return cls(**json.loads((folder / "plan.json").read_text()))
