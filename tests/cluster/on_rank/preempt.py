"""Reads from workers of every kind, saves at a preemption, and finishes when it is restarted."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import hpcdl


def main(loader_methods):
    readers = []
    if loader_methods:
        from torch.utils.data import DataLoader

        for method in loader_methods:
            loader = DataLoader(range(10**6), num_workers=1, multiprocessing_context=method)
            readers.append(iter(loader))
    pools = [multiprocessing.get_context(method).Pool(1) for method in ("fork", "forkserver")]
    workers = [pool.apply(os.getpid) for pool in pools]
    hpcdl.init()
    while not hpcdl.preempted():
        for reader in readers:
            next(reader)
        print("dawdling")
        time.sleep(0.2)
    time.sleep(3)  # longer than a launcher or the wrapper's guard would wait
    for reader in readers * 3:
        next(reader)
    assert workers == [pool.apply(os.getpid) for pool in pools]
    for pool in pools:
        pool.apply_async(time.sleep, [1000])
        pool.terminate()
    hpcdl.save_checkpoint(True, "checkpoint")
    print("saved")


if __name__ == "__main__":
    if Path("checkpoint").exists():
        print("resumed")
    else:
        main(sys.argv[1:])
