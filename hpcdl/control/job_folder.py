"""The private folder through which `hpcdl run` and its ranks tell each other things."""

from __future__ import annotations

import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "HPCDL_JOB_DIR"


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def create_secret(self) -> None:
        descriptor = os.open(self.path / "secret", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:
            file.write(secrets.token_bytes(32))

    def secret(self) -> bytes:
        return (self.path / "secret").read_bytes()

    def write_orders(self, orders: dict[str, bool]) -> None:
        """Says that a driver places the ranks, and what they must know before they ask it."""
        draft = self.path / "draft.orders"
        draft.write_text(json.dumps(orders))
        draft.replace(self.path / "orders")

    def orders(self) -> dict[str, bool] | None:
        try:
            return dict(json.loads((self.path / "orders").read_text()))
        except FileNotFoundError:
            return None

    def record_exit(self, rank: int) -> None:
        """Lets ranks that wait in `init()` for this one give up at once."""
        (self.path / f"exited.{rank}").touch()

    def has_exited(self, rank: int) -> bool:
        return (self.path / f"exited.{rank}").exists()

    def record_blame(self, rank: int, culprit: int) -> None:
        """Says that the error which `rank` is about to raise is an after-effect of `culprit`."""
        draft = self.path / f"draft.{rank}"
        draft.write_text(str(culprit))
        draft.replace(self.path / f"blame.{rank}")

    def clear_blame(self, rank: int) -> None:
        (self.path / f"blame.{rank}").unlink(missing_ok=True)

    def blamed_by(self, rank: int) -> int | None:
        try:
            return int((self.path / f"blame.{rank}").read_text())
        except FileNotFoundError:
            return None
