"""Finds what this machine has: MPI, NCCL, network interfaces, processes and launchers."""
