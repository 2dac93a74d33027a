"""Leaves out the tests marked `slow` unless pytest is given --all."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes, so runs only with --all")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # With -n, a folder stays on one worker, since its tests share builds or a cluster.
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(TESTS).parts[0]))
    if config.getoption("--all"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
    items[:] = [item for item in items if not item.get_closest_marker("slow")]
