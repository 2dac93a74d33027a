"""Turns a timeline into a summary and a page that say where a job's time went."""
