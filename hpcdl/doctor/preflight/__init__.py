"""`hpcdl doctor` before a job: runs the checks on each node, compares them, tries collectives."""
