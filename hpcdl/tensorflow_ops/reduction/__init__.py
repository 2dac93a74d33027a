"""Reduces each gradient exactly once, through any mix of tapes and optimizers: see reducer.py."""
