"""TensorFlow and Keras jobs that lose and gain ranks."""

import pytest

from support import framework_variables

pytestmark = pytest.mark.slow


def check_fits(jobs):
    assert jobs.results("accumulating") == [[2] * 12] * 2, jobs.output()
    assert len(list(jobs.folder.glob("event.[0-9]"))) == 3
    assert jobs.results("fit") == [[2] * 6 + [1] * 6], jobs.output()


def test_graphs_and_fit_go_on_at_other_sizes(jobs):
    variables = framework_variables("tensorflow")
    jobs.run("-np 1 --min-np 1 --slots", "keras_training.py", "tape", **variables)
    assert jobs.results("tape") == [[1, 1, 3, 3, 2, 2]] * 2, jobs.output()
    assert jobs.results("session") == [4 * 1.5] * 2 and jobs.results("layer") == [[6]] * 2
    check_fits(jobs)


@pytest.mark.parametrize("choice", ["KERAS_BACKEND=torch", "TF_USE_LEGACY_KERAS=1"])
def test_the_other_kinds_of_keras_over_gloo(jobs, choice):
    variables = framework_variables("tensorflow") | dict([choice.split("=")])
    jobs.run("-np 2 --min-np 1", "keras_training.py", TEST_NODE_EACH="1", **variables)
    check_fits(jobs)
