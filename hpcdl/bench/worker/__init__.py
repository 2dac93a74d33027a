"""What the ranks of a benchmark run.

Horovod's environment has no hpcdl, so this package travels as a zip application: it imports
its own modules relatively, and hpcdl only in order to measure it. `main` loads the plan,
and calls `run_plan` in the module that the plan names.
"""
