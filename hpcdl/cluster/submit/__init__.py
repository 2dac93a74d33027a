"""Turns a request into a batch script, and queues it."""
