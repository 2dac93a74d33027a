"""Runs on_rank/elastic_trainer.py under a launcher, and lets a test watch and harm it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support import HPCDL
from support.ranks import ON_RANK

TIMEOUT_SECONDS = 120
IMPATIENT = {"HOROVOD_GLOO_TIMEOUT_SECONDS": 2}
TRAINER = [sys.executable, str(ON_RANK / "elastic_trainer.py")]
SHARDED_TRAINER = [sys.executable, str(ON_RANK / "sharded_trainer.py")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Training:
    def __init__(self, folder):
        self.folder = folder
        self.launcher = None
        (folder / "tmp").mkdir()

    def start(self, *flags, launcher=(*HPCDL, "run"), command=TRAINER, base=os.environ, **env):
        variables = {"TMPDIR": self.folder / "tmp", **env}
        with open(self.folder / "log", "w") as log:
            self.launcher = subprocess.Popen(
                [*launcher, *" ".join(flags).split(), *command],
                cwd=self.folder,
                env={**base, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in variables.items()}},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def write(self, name, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").chmod(0o755)
        (self.folder / "draft").rename(self.folder / name)

    def offer(self, hosts):
        """Sets what `--host-discovery-script discover` finds."""
        self.write("discover", f"#!/bin/sh\nprintf '%s\\n' {hosts}\n")

    def published(self, name="status"):
        paths = self.folder.glob(f"{name}.*")
        return {int(path.suffix[1:]): json.loads(path.read_text()) for path in paths}

    def wait_until(self, condition, while_running=True, seconds=TIMEOUT_SECONDS):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out:\n{self.log}"
            assert not while_running or self.launcher.poll() is None, self.log
            time.sleep(0.02)
        return result

    def world(self, size, without=()):
        """Waits until so many workers take new steps together. Returns them by rank."""
        before = self.published()

        def stepping():
            now = self.published()
            fresh = {w: each["members"] for w, each in now.items() if each != before.get(w)}
            for members in fresh.values():
                agreed = all(fresh.get(worker) == members for worker in members)
                if agreed and len(members) == size and not set(without) & set(members):
                    return members
            return None

        return self.wait_until(stepping)

    def signal(self, worker, number=signal.SIGKILL):
        os.kill(self.published()[worker]["pid"], number)

    def order(self, worker, **fault):
        self.write(f"fault.{worker}", json.dumps(fault))

    def finish(self, size):
        (self.folder / "finish").touch()
        self.ends_with(0)
        results = list(self.published("result").values())
        assert len(results) == size and all(each == results[0] for each in results), self.log

    def ends_with(self, code, *phrases):
        self.wait_until(lambda: self.launcher.poll() is not None, while_running=False)
        assert self.launcher.returncode == code, self.log
        assert all(phrase in self.log for phrase in phrases), self.log
        self.leaves_nothing()

    def leaves_nothing(self):
        pids = [each[name] for each in self.published().values() for name in ("pid", "agent")]
        self.wait_until(lambda: not any(map(is_running, pids)), while_running=False)

    def close(self):
        if self.launcher:
            self.launcher.kill()
            self.launcher.wait()
