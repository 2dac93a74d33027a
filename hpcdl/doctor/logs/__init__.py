"""Finds out from its logs why a job failed.

`reading` cleans the bytes, `scanner` turns the lines that the rules know into events, `root_cause`
picks the root cause among them, and `diagnosis` words the findings.
"""
