"""The folder in which a job keeps its script, its settings and its exit code."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from hpcdl import __version__
from hpcdl.cluster.directives import Directives
from hpcdl.cluster.errors import ClusterError

FORMAT_VERSION = 1
_PLAIN_PATH = re.compile(r"[\w/.+@-]+", re.ASCII)
_MARKS = ("started", "exit-code", "cancelled")
# More than the clocks of a working cluster differ by.
_OLD_MARK_SECONDS = 600


def jobs_folder(directory: Path, from_site: str, must_be_plain: bool) -> Path:
    """Some launchers paste the wrapper's path into a shell command, unquoted."""
    choices = [Path(from_site)] if from_site else [_beside(directory), _state() / "jobs"]
    if not from_site and not _can_write_under(choices[0]):
        del choices[0]  # as in a group's directory, where a colleague submitted first
    for folder in choices:
        if not must_be_plain or _PLAIN_PATH.fullmatch(str(folder)):
            return folder
    raise ClusterError(
        f"this launcher cannot start a script under {choices[-1]}; set the site profile's "
        "jobs_folder to a shared folder without spaces, quotes or other signs in its path"
    )


def _can_write_under(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return os.access(existing, os.W_OK | os.X_OK)


def prepare_jobs_folder(folder: Path) -> None:
    """Fails now if the job would be unable to write its wrapper later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ignore_file = folder.parent / ".gitignore"
        if folder.parent.name == ".hpcdl" and not ignore_file.exists():
            ignore_file.write_text("*\n")
        writable = os.access(folder, os.W_OK | os.X_OK)
    except OSError:
        writable = False
    if not writable:
        raise ClusterError(
            f"cannot write to {folder}; submit from a writable directory that the nodes share"
        )


class Settings(NamedTuple):
    name: str
    directory: Path
    directives: Directives


@dataclass(frozen=True)
class JobRecord:
    """An array has one for its script and settings, and one beside that for each task."""

    folder: Path

    @classmethod
    def save(cls, folder: Path, settings: dict[str, Any], script: bytes) -> JobRecord:
        # Private, because --env values are in it. The job itself may have got here first.
        folder.mkdir(mode=0o700, exist_ok=True)
        if (folder / "job.json").exists():
            cls(folder)._drop_old_marks()
        (folder / "job.sbatch").write_bytes(script)
        settings = {"format": FORMAT_VERSION, "hpcdl": __version__, **settings}
        (folder / "job.json").write_text(json.dumps(settings, indent=2) + "\n")
        return cls(folder)

    @classmethod
    def find(
        cls, job: str, directory: Path, fits: Callable[[JobRecord], bool] = lambda _: True
    ) -> JobRecord | None:
        """The newest that fits. Numbers recur on clusters that share a home, and after a reset."""
        places = (parent / job.partition("_")[0] for parent in (_beside(directory), _index()))
        folders = dict.fromkeys(place.resolve() for place in places if os.access(place, os.R_OK))
        newest_first = sorted(folders, key=os.path.getmtime, reverse=True)
        return next(filter(fits, (cls(folder.with_name(job)) for folder in newest_first)), None)

    def remember(self) -> None:
        """Lets `find` succeed from any directory. A read-only home only loses that."""
        link = _index() / self.folder.name
        with contextlib.suppress(OSError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(self.folder)

    def task(self, job: str) -> JobRecord:
        return JobRecord(self.folder.with_name(job))

    def jobs(self) -> list[str]:
        """The tasks that have started, if this is an array; else the job itself."""
        tasks = [
            folder.name
            for folder in self._task_folders()
            if any(map(JobRecord(folder)._read, _MARKS))
        ]
        return tasks or ([self.folder.name] if self.folder.is_dir() else [])

    def settings(self) -> Settings | None:
        """None for a script that was run again with plain sbatch."""
        path = self.folder.with_name(self.folder.name.partition("_")[0]) / "job.json"
        try:
            saved = json.loads(path.read_text())
            if saved["format"] != FORMAT_VERSION:
                raise ClusterError(
                    f"{path} has format {saved['format']}, and this hpcdl reads {FORMAT_VERSION}"
                )
            directives = saved["directives"]
            return Settings(directives["job-name"], Path(saved["request"]["directory"]), directives)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise ClusterError(f"{path} is damaged") from None

    def started(self) -> list[str]:
        """Slurm's own number for the job and its batch host, once the script has begun."""
        return self._read("started").split()

    def exit_code(self) -> int | None:
        text = self._read("exit-code").strip()
        return int(text) if text.isdecimal() else None

    def mark_cancelled(self) -> None:
        """Without an accounting database, nothing else will remember it."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / "cancelled").write_text("by hpcdl cancel\n")

    def was_cancelled(self) -> bool:
        return bool(self._read("cancelled"))

    def _task_folders(self) -> list[Path]:
        return list(self.folder.parent.glob(f"{self.folder.name}_*"))

    def _drop_old_marks(self) -> None:
        """Those of an earlier job with this number, which would pass for the new one's."""
        for folder in (self.folder, *self._task_folders()):
            for mark in (folder / name for name in _MARKS):
                with contextlib.suppress(FileNotFoundError):
                    if mark.stat().st_mtime < time.time() - _OLD_MARK_SECONDS:
                        mark.unlink()
        os.utime(self.folder)  # for `find`, since overwriting its files leaves its time alone

    def _read(self, name: str) -> str:
        try:
            # NFS remembers that a file was missing, until the folder is listed.
            return (self.folder / name).read_text() if name in os.listdir(self.folder) else ""
        except FileNotFoundError:
            return ""


def remembered_jobs() -> list[str]:
    """This user's jobs whose folders still exist, oldest first."""
    links = sorted(_index().glob("[0-9]*"), key=lambda link: link.lstat().st_mtime)
    return [link.name for link in links if os.path.exists(link)]


def _beside(directory: Path) -> Path:
    return directory / ".hpcdl" / "jobs"


def _state() -> Path:
    return platformdirs.user_state_path("hpcdl")


def _index() -> Path:
    return _state() / "submitted"
