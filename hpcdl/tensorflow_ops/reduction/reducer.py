"""Reduces gradients exactly once, through any mix of distributed tapes and optimizers.

All of a step's gradients enter one Python op. The state is kept behind it, and not in the graph,
so it does not matter how a program divides a step into functions or when they are traced.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from hpcdl.runtime import driver_link, session
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.operations import BLOCKING, Max, Sum
from hpcdl.runtime.training import float16
from hpcdl.runtime.training.gradients import (
    Gradients,
    Rows,
    StepReducer,
    divided,
    name_of,
    second_sum_error,
)
from hpcdl.tensorflow_ops.compression import WIDE_FLOATS, FP16Compressor
from hpcdl.tensorflow_ops.errors import as_tensorflow_errors
from hpcdl.tensorflow_ops.graphs import Label, any_rows, run
from hpcdl.tensorflow_ops.reduction import equality, flat_buffer, history, subsamples
from hpcdl.tensorflow_ops.tensors import host_view

Stage = Callable[[Gradients, Sequence[Any], Optional[str], bool], Optional[Gradients]]
"""Like `StepReducer.totals`, but gives None while passes are being accumulated."""


class TensorReducer(StepReducer):
    operations = flat_buffer.operations
    float16_compressor = FP16Compressor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_due: dict[int, bool] = {}

    def key(self, variable: Any) -> int:
        return id(history.identity_of(variable))

    def dense(self, gradient: Any, variable: Any) -> Any:
        if gradient is None:
            return tf.zeros(variable.shape, variable.dtype)
        return tf.math.unsorted_segment_sum(*gradient, variable.shape[0])

    def tensor(self, array: Any) -> Any:
        return tf.convert_to_tensor(array)

    def resume_steps(self, steps: list[tuple[int, Gradients]]) -> None:
        super().resume_steps(steps)
        self._is_due.clear()

    def escapes_float16(self, tensor: Any) -> bool:
        wide = tensor.dtype in WIDE_FLOATS
        return wide and float16.escapes(
            float16.largest_in(host_view(tensor)), *self.growth_and_shrinkage()
        )

    def may_have_peers(self) -> bool:
        """Now, or whenever the graph that is being traced runs."""
        return self.has_peers() or driver_link.is_elastic()

    def changes_nothing(self) -> bool:
        return self.passes_per_step == 1 and not self.may_have_peers()

    def compute(self, gradients: Gradients, variables: Sequence[Any]) -> Gradients:
        """Final gradients for the program to work on; zeros while passes are accumulated."""
        return self._run(self._for_the_program, gradients, variables)[1]

    def compute_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """`compute`, on (gradient, variable) pairs."""
        listed = list(pairs)
        variables = [variable for _, variable in listed]
        return list(zip(self.compute([gradient for gradient, _ in listed], variables), variables))

    def apply(
        self, gradients: Gradients, variables: Sequence[Any], step: Callable[[Gradients], Any]
    ) -> Any:
        is_due, totals = self._run(self._for_the_step, gradients, variables)
        if isinstance(is_due, bool):
            return step(totals) if is_due else None
        return tf.cond(is_due, lambda: _after(step(totals)), lambda: _after(None))

    def _for_the_program(
        self, gradients: Gradients, variables: Sequence[Any], name: str | None, fixed_forms: bool
    ) -> Gradients | None:
        sums = self.accumulate(gradients, variables)
        totals = None if sums is None else self.totals(sums, variables, name, fixed_forms)
        past = session.state[history.History]
        for at, (variable, is_local) in enumerate(zip(variables, self.are_local(variables))):
            self._is_due[self.key(variable)] = totals is not None
            if sums is not None and totals is not None:
                record = history.Record(is_local, self._subsampled(sums[at], totals[at]))
                past.add_record(self.process_set, variable, record)
        return totals

    def _subsampled(self, gradient: Any, total: Any) -> subsamples.Reduction | None:
        own = flat_buffer.tensor_of(gradient)
        if own is None or not history.wants_subsample(self.op, own):
            return None
        values = flat_buffer.values_of(total.values if isinstance(total, Rows) else total, gradient)
        return subsamples.Reduction(subsamples.of_gradient(own), subsamples.of_array(values))

    def _for_the_step(
        self, gradients: Gradients, variables: Sequence[Any], name: str | None, fixed_forms: bool
    ) -> Gradients | None:
        keys = list(map(self.key, variables))
        counted = [self._is_due.pop(key) for key in keys if key in self._is_due]
        if counted:
            sums = gradients if counted[0] else None
        else:
            sums = self.accumulate(gradients, variables)
        if sums is None:
            return None

        past = session.state[history.History]
        records = [past.take_record(self.process_set, variable) for variable in variables]
        own_sums = past.take_sums(self.process_set)
        final = {at for at, record in enumerate(records) if record and record.is_local}
        recorded = [at for at, record in enumerate(records) if record and not record.is_local]
        results = list(sums)
        if recorded and self.has_peers():
            # The program may since have changed what it was given, or put others in its place.
            given = [flat_buffer.tensor_of(sums[at]) for at in recorded]
            final.update(
                compress(recorded, equality.equal_everywhere(given, name, self.process_set))
            )
        rest = [at for at in range(len(variables)) if at not in final]
        if self.op == Sum and rest and self.has_peers():
            history.has_summing_optimizer = True
            given, listed = [sums[at] for at in rest], [variables[at] for at in rest]
            terms = self._terms(given, listed, [records[at] for at in rest], own_sums, name)
            for at, term in zip(rest, terms):
                results[at] = term
        if rest:
            totals = self.totals(
                [results[at] for at in rest], [variables[at] for at in rest], name, fixed_forms
            )
            for at, total in zip(rest, totals):
                results[at] = total
        return results

    def _terms(
        self,
        gradients: Gradients,
        variables: Sequence[Any],
        records: list[history.Record | None],
        own_sums: list[subsamples.Reduction],
        name: str | None,
    ) -> Gradients:
        """This rank's terms of the sums. Raises if a gradient holds a sum already."""
        terms, given = list(gradients), list(map(flat_buffer.tensor_of, gradients))
        if recorded := [at for at, record in enumerate(records) if record]:
            # A norm, and so clipping, can depend on a rank's CPU and its number of threads.
            alike, ranks = equality.equal_but_for_rounding(
                [given[at] for at in recorded], name, self.process_set
            )
            for at in compress(recorded, alike):
                terms[at], given[at] = divided(given[at], ranks), None
        summed = np.zeros(len(given), np.uint8)
        for at, (gradient, is_local) in enumerate(zip(given, self.are_local(variables))):
            of_tape = record.reduction if (record := records[at]) else None
            if gradient is not None and not is_local and (of_tape or own_sums):
                subsample = subsamples.of_gradient(gradient)
                is_near = of_tape is not None and of_tape.nearly_gave(subsample)
                summed[at] = is_near or any(each.gave(subsample) for each in own_sums)
        arrays.operations.allreduce(
            [summed], name and f"{name}.summed", Max, 1, 1, self.process_set, BLOCKING, True, True
        )
        for variable in compress(variables, summed):
            raise second_sum_error(f"a gradient of {name_of(variable)}")
        return terms

    def _run(
        self, stage: Stage, gradients: Gradients, variables: Sequence[Any]
    ) -> tuple[Any, Gradients]:
        """Returns whether a step is due, as a tensor if only the run can tell, and the results."""
        if self.changes_nothing() or not variables:
            return True, list(gradients)
        own = [self._own_form(gradient) for gradient in gradients]
        if tf.executing_eagerly():
            with as_tensorflow_errors():
                reduced = stage(own, variables, None, False)
            is_due, results = reduced is not None, _zeros_like(own) if reduced is None else reduced
        else:
            is_due, results = self._add_to_graph(stage, own, variables)
        totals = [
            tf.IndexedSlices(*total, before.dense_shape) if isinstance(total, Rows) else total
            for total, before in zip(results, gradients)
        ]
        return self.passes_per_step == 1 or is_due, totals

    def _add_to_graph(
        self, stage: Stage, own: Gradients, variables: Sequence[Any]
    ) -> tuple[Any, Gradients]:
        # Compressors and accumulation compute on the gradients, and so need real tensors.
        is_plain = self.compression is NoneCompressor and self.passes_per_step == 1
        small = flat_buffer.FlatBuffer(own if is_plain else [])
        absent = [at for at, each in enumerate(own) if each is None]

        def body(tensors: list[Any], name: str | None) -> Sequence[Any]:
            given = _filled(own, tensors)
            flat = small.open(given)
            reduced = stage(given, variables, name, True)
            totals = _zeros_like(given) if reduced is None else reduced
            for at in absent:
                if totals[at] is not None:
                    raise ValueError(
                        f"{name_of(variables[at])} had a gradient in an earlier pass and has none "
                        "in this graph; pass unconnected_gradients='zero' to tape.gradient()"
                    )
            is_due = tf.constant(reduced is not None)
            return [is_due, small.close(flat, totals), *_parts(small.without_members(totals))]

        large = small.without_members(own)
        specs = [tf.TensorSpec([], tf.bool), small.spec, *_specs(large)]
        label = Label("allreduce", None, self.process_set)
        is_due, flat, *outputs = run(label, body, _parts(own), specs)
        results = _filled(large, outputs)
        small.split_into(results, flat)
        return is_due, results

    def _own_form(self, gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices) and not self.sparse_as_dense:
            return Rows(*map(tf.convert_to_tensor, (gradient.values, gradient.indices)))
        return None if gradient is None else tf.convert_to_tensor(gradient)


def _zeros_like(gradients: Gradients) -> Gradients:
    return [None if each is None else tf.zeros_like(each) for each in gradients]


def _parts(gradients: Gradients) -> list[Any]:
    present = (each for each in gradients if each is not None)
    return [part for each in present for part in (each if isinstance(each, Rows) else [each])]


def _filled(outline: Gradients, parts: Sequence[Any]) -> Gradients:
    """The reverse of `_parts`."""
    rest = iter(parts)
    return [
        None
        if each is None
        else Rows(next(rest), next(rest))
        if isinstance(each, Rows)
        else next(rest)
        for each in outline
    ]


def _specs(gradients: Gradients) -> list[Any]:
    return _parts(
        [Rows(*any_rows(list(each))) if isinstance(each, Rows) else each for each in gradients]
    )


def _after(result: Any) -> Any:
    """Something that both branches of a cond can return."""
    ordered = result is None or tf.compat.v1.executing_eagerly_outside_functions()
    with tf.control_dependencies([] if ordered else [result]):
        return tf.identity(True)
