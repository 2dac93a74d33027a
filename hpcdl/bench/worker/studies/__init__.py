"""The measurements that run only on request: the other `--parts`, `--hosts` and `--tune`."""
