"""Writes logs as failing jobs do, and asks the doctor about them."""

import functools
import tempfile
from pathlib import Path

from hpcdl.doctor.logs.diagnosis import Diagnosis
from hpcdl.doctor.logs.rule_files import load_rules

TIME_LIMIT = (
    "slurmstepd: error: *** JOB 41 ON n1 CANCELLED AT 2026-03-02T04:00:11 DUE TO TIME LIMIT ***\n"
)


@functools.cache
def shipped_rules():
    return load_rules([])


def diagnose(*logs, rules=None, names=None):
    diagnosis = Diagnosis(rules or shipped_rules())
    with tempfile.TemporaryDirectory() as folder:
        for name, log in zip(names or [f"{at}.log" for at in range(len(logs))], logs):
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(log if isinstance(log, bytes) else log.encode())
            diagnosis.read_file(path)
    return diagnosis.findings()


def steps(count, label=""):
    return "".join(f"{label}step {step} loss {1 / (step + 1):.4f}\n" for step in range(count))


def traceback(exception, label="", line=31, source="loss = step(batch)"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "train.py", line {line}, in <module>',
        f"    {source}",
        '  File "/env/lib/python3.11/site-packages/torch/nn/module.py", line 1750, in _call',
        "    return forward(*args)",
        exception,
    ]
    return "".join(f"{label}{text}\n" for text in lines)


def interleaved(*logs):
    return "".join(line for lines in zip(*(log.splitlines(True) for log in logs)) for line in lines)
