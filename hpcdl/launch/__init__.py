"""Starts and supervises ranks. Nothing here imports NumPy or a framework."""
