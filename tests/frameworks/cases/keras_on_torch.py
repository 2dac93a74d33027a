"""What only Keras on torch has."""

from functools import partial
from unittest import mock

import torch
from keras_setting import check_fit, optimizers


def case_a_compiled_step_is_reduced():
    graphs = []

    def run_as_traced(graph, _inputs):  # generating code would take a minute
        graphs.append(graph)
        return graph.forward

    with mock.patch.object(torch, "compile", partial(torch.compile, backend=run_as_traced)):
        check_fit(lambda: optimizers.SGD(0.1, 0.9), compile={"jit_compile": True})
    assert graphs
