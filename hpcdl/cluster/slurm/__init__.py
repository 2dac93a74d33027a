"""Runs Slurm's commands, and keeps each job's record and log."""
