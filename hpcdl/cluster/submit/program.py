"""What can be told about the user's command without running it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from hpcdl.cluster.errors import ClusterError


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[0-9.]*", Path(program).name))


def name_for(command: Sequence[str]) -> str:
    """A job name: `train` for `python train.py`."""
    return re.sub(r"[^\w.+-]", "_", Path(_python_script(command) or command[0]).stem) or "hpcdl"


def check_runnable(command: Sequence[str], directory: Path, search_path: str | None) -> None:
    """`search_path` is None if only the job will know it."""
    program = command[0]
    found = shutil.which(directory / program if os.sep in program else program, path=search_path)
    may_be_found_later = search_path is None and re.fullmatch(r"[\w.+-]+", program)
    if not found and not may_be_found_later:
        raise ClusterError(f"cannot run {program!r}: {_why_not_runnable(program, directory)}")
    with contextlib.suppress(OSError), open(found or os.devnull, "rb") as file:
        if re.fullmatch(rb"#!.*\r\n", file.readline(256)):
            raise ClusterError(
                f"cannot run {program!r}: its #! line ends in CRLF; run dos2unix on it"
            )
    if Path(program).name in ("bash", "sh") and command[1:]:
        with contextlib.suppress(OSError), open(directory / command[1], "rb") as file:
            if file.readline(256).endswith(b"\r\n"):
                raise ClusterError(f"the lines of {command[1]!r} end in CRLF; run dos2unix on it")
    script = _python_script(command)
    if script and not os.path.exists(directory / script):
        folder = Path(script).parent
        others = [str(folder / path.name) for path in (directory / folder).glob("*.py")]
        advice = "".join(f"; did you mean {name}?" for name in get_close_matches(script, others, 1))
        raise ClusterError(f"cannot find the script {script!r} from {directory}{advice}")


def _why_not_runnable(program: str, directory: Path) -> str:
    if re.match(r"\w+=", program):
        return "set variables with --env NAME=VALUE"
    if os.path.isfile(directory / program):
        return "name its interpreter first, or make it executable and give its path"
    if " " in program:
        return "give the command as separate words, without quotes around the whole"
    return "no such file" if os.sep in program else "it is not on the PATH"


def _python_script(command: Sequence[str]) -> str | None:
    if not is_python(command[0]):
        return None
    # Any other option may take a value or replace the script, so nothing is guessed past it.
    words = (word for word in command[1:] if not re.fullmatch(r"-[BEIOPSbqsuv]+", word))
    first = next(words, "-")
    return None if first.startswith("-") else first
