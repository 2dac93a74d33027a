"""What the ranks check. The test suite runs the same cases on more front ends and transports."""

MOST_RANKS = 5
"""For which the samples' sums and products are exact in every dtype, in any order."""
