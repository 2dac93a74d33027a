"""Measures hpcdl beside its peers. Only the ranks, in `worker`, import a framework."""
