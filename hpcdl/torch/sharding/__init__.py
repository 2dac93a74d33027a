"""Shards an optimizer: each rank steps, and keeps the state of, a part of the parameters."""
