"""Runs a job through its agents: hosts, membership, and the report of the first failure."""
