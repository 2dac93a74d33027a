"""Keeps an optimizer with op=Sum from summing gradients that the program has reduced itself.

Gradients that are equal on all ranks prove nothing, since the ranks may have had the same data.
"""

from __future__ import annotations

from typing import Callable

from hpcdl.runtime import state
from hpcdl.runtime.checksums import bounds, ranks_differ
from hpcdl.runtime.errors import MismatchError

NO_SUSPICION = [1, 0, 0, 0, 0]
_reduced_elements = 0


def note_allreduce(elements: int) -> None:
    """For the program's own."""
    global _reduced_elements
    _reduced_elements += elements


class Watch:
    """One optimizer's, from step to step."""

    def __init__(self) -> None:
        self._elements_before = _reduced_elements

    def vote(self, elements: int, checksum: Callable[[], int]) -> list[int]:
        """On the gradients that are about to be summed. To be reduced with Max."""
        by_hand = _reduced_elements - self._elements_before
        self._elements_before = _reduced_elements
        number = checksum() if 0 < elements <= by_hand else 0
        return [0, *bounds(number), *bounds(state.current_place().rank)] if number else NO_SUSPICION


def were_reduced(votes: list[int]) -> bool:
    """Whether several ranks have the same gradients, after allreduces that could have made them."""
    return not votes[0] and not ranks_differ(*votes[1:3]) and ranks_differ(*votes[3:5])


def refusal(what: str = "gradients that the program has reduced") -> MismatchError:
    return MismatchError(
        f"an optimizer with op=Sum was given {what}, and would sum it again. Give it each rank's "
        "own gradients, and put any further term into the loss. For gradients that the program "
        "reduces itself, use an optimizer that is not distributed"
    )
