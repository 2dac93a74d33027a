"""Runs a job through its agents: hosts, membership, and the report of a failure's root cause."""
