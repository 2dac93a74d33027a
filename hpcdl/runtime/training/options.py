"""Checks on the arguments that every front end's distributed optimizer takes."""

from __future__ import annotations

import warnings
from typing import Callable

from hpcdl.runtime import session
from hpcdl.runtime.ops.operations import Adasum, Average, Max, Min, Product, Sum
from hpcdl.runtime.process_sets import ProcessSet, explain_unusable


def check_reduction(op: int, predivide_factor: float, process_set: ProcessSet) -> None:
    session.current_place()
    if getattr(process_set, "process_set_id", None) is None:
        explain_unusable(process_set)
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be one of hpcdl's, such as Average, Sum or Adasum, not {op!r}")
    if predivide_factor != 1 and (op != Average or predivide_factor <= 0):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=Average")


def checked_passes(passes: int) -> int:
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
    return passes


def check_groups(num_groups: int, groups: object, is_parameter: Callable[[object], bool]) -> None:
    """hpcdl fuses by itself, but refuses what Horovod refuses."""
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=3)
    groups = num_groups or None if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(
        isinstance(group, list) and all(map(is_parameter, group)) for group in groups
    ):
        raise ValueError("groups must be a positive number or a list of lists of parameters")
    members = [id(each) for group in groups for each in group]
    if len(set(members)) < len(members):
        raise ValueError("groups has a parameter more than once")
