"""Measures hpcdl beside its peers. Only the ranks, in `worker`, import a framework.

`request` says what to measure, and `suite` starts a `job` for each group of libraries, under one of
the `launchers`. The ranks write records, which `results` joins and `output` shows.
"""
