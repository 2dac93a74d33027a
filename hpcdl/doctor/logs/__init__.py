"""Finds out from its logs why a job failed.

`reading` cleans the bytes, `scanner` turns the lines that the rules know into events, `blame`
picks the first cause among them, and `diagnosis` words the findings.
"""
