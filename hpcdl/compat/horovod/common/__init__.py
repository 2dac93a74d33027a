"""Horovod's names that belong to no framework."""
