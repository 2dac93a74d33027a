"""Says what is wrong with an environment, and why a job failed or is slow."""
