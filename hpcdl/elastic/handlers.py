"""Objects that a program holds on to, and that therefore have to be restored in place."""

from __future__ import annotations

import copy
from typing import Any

from hpcdl.runtime.ops.objects import broadcast_object


class Restorable:
    """A whole state, or one of its attributes."""

    def save(self) -> None:
        """Keeps a copy of the live value in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives all ranks the value of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Called in each new world, before the reset callbacks."""

    def commit_contents(self) -> Any:
        """What `save()` kept, as something that pickles."""
        raise NotImplementedError(
            f"to go to disk, {type(self).__name__} needs commit_contents() and "
            "load_commit_contents()"
        )

    def load_commit_contents(self, contents: Any) -> None:
        """Makes `contents` both the saved and the live value."""
        raise NotImplementedError


class StateHandler(Restorable):
    """Saves, restores and broadcasts one attribute of a state."""

    source = 0
    """The rank from which `sync()` broadcasts."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def has_local_gradients(self) -> bool:
        """Whether a commit now would depend on what this rank alone has accumulated."""
        return False

    def pool_gradients(self) -> None:
        """All ranks call it before `save()`, if any has local gradients."""

    def is_sharded(self) -> bool:
        """Whether each rank has only a part of the value. If so, all call the next two."""
        return False

    def replicate(self, leaving: list[int]) -> None:
        """Before `save()`. Gives each part to a second rank, which is not one of those."""

    def gather_commit(self) -> None:
        """Before rank 0's `commit_contents()`."""


class StateDictHandler(StateHandler):
    """For whatever has `state_dict()` and `load_state_dict()`, such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self.save()

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))  # which may keep what it is given

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict(), self.source))

    def commit_contents(self) -> Any:
        return self._saved

    def load_commit_contents(self, contents: Any) -> None:
        self._saved = contents
        self.restore()


class SamplerStateHandler(StateDictHandler):
    def reset(self) -> None:
        self.value.load_state_dict(self.value.state_dict())


def has_state_dict(value: object) -> bool:
    return not isinstance(value, type) and all(
        hasattr(value, name) for name in ("state_dict", "load_state_dict")
    )


class CollectionHandler(StateHandler):
    """For a list, tuple or dictionary whose members all have handlers."""

    def __init__(self, value: Any, members: list[StateHandler]) -> None:
        super().__init__(value)
        self.members = members
