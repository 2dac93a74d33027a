"""The error that every refusal in this package raises."""


class ClusterError(Exception):
    """A request that cannot be met. The message names the cause and, where known, the cure."""
