"""Finds what this machine has: MPI, NCCL, network interfaces and processes."""
