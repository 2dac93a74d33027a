"""What the ranks check. The test suite runs the same cases on more front ends and transports."""
