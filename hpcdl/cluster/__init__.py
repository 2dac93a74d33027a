"""Slurm, Lmod and MPI installations, as seen from a login node. Imports no framework."""
