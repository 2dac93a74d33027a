"""Brings the ranks together, over MPI or through the store, and builds each one's engine."""
