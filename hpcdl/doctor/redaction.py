"""Removes secrets from text that is to leave the cluster."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

REMOVED = "[removed]"
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(?:token(?!s|iz|_?(?:id|count|type|len))|secret|passw(?:or)?d|passphrase|credential|cookie"
    r"|authorization|bearer|signature|(?:api|access|private|auth|account|licen[cs]e)[-_ ]?key"
    r"|(?:(?<=[-_])|(?-i:(?<=[a-z])(?=[A-Z])))(?:key(?!_value|_pad)|(?<!ward.)pass|pwd|pw|pat|jwt|auth|dsn)(?![a-z])"
    r"""|webhook|(?-i:KEY\b)|\b(?:key|auth|sig|pwd|pass)(?=["'\]]* ?=|["'][:,]| +[|\u2502])"""
    r"|\bsshpass|(?<=wandb )login|\blogin(?=\()|\b(?:login|mysql)(?=.{0,200} -p)"
    r"|\bcurl(?=.{0,200} (?:-u|--user)))"
    # The rest of the name. A traceback keeps the line number of credentials.py.
    r'(?![\w./-]{0,80}\.py")[a-z_]{0,40}',
    re.IGNORECASE,
)
# A line that ends like this has yet to give the value: `key = (`, `key: str = \`, `key: |`.
_OPEN_END = re.compile(r'''(?:^[\s"'\]]*|(?:[=:(\[{,\\]|: *[|>][-+]?|\bis|"""|\'\'\')\s*)$''')
# What a launcher puts in front of each line.
_LABEL = re.compile(r"(?:\[[\w, :]{1,40}\](?:<\w+>)?:? ?| *\d+: )*")
_RULE = re.compile(r"[\s|+:]*[-=\u2500-\u257f][-=\u2500-\u257f\s|+:]{2,}")
_MOST_LINES_OF_A_VALUE = 100
_VALUE = re.compile(r"(?<![\w+/-])(?=[\w+/-]*\d)(?=[\w+/-]*[a-zA-Z])\w[\w+/-]{11,}=*")
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]{0,16384}?(?:-----END [A-Z ]*-----|\Z)"
)
_USER_IN_URL = re.compile(r"(?<=://)(?:[^/\s:]{0,256}:[^\s'\"]{1,256}|[^/\s@]{1,256})(?=@)")
_LONG_WORD = re.compile(r"[\w+/.:-]{20,1024}=*", re.ASCII)
# detect-secrets lacks the services that training scripts use most. Weights & Biases' older keys
# are 40 hexadecimal digits.
_KEY_FORMS = re.compile(
    r"\b(?:(?:hf|github_pat|wandb_v1)_\w{20}|(?:sk|nvapi)-[\w-]{20}|AIza[\w-]{35}|[0-9a-f]{40}\b)"
    r"|hooks\.slack\.com/"
)
# Bits for each character. Long names in CamelCase stay below it.
_RANDOM_ENTROPY = 4.2


def has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(text: str) -> Iterator[str]:
    """What a script gives to a secret's name may stand in the log without that name."""
    for _, dropped in _split_lines(text):
        if value := _VALUE.search(dropped):
            yield value[0]


def _split_lines(text: str) -> Iterator[tuple[str, str]]:
    """Each line as what stays and what goes: all after a secret's name, and a value below it."""
    lines = text.split("\n")
    hidden_until = 0
    for number, line in enumerate(lines):
        name = _SECRET_NAME.search(line)
        end = name.end() if name else len(line)
        if number < hidden_until:
            end = len(line) - len(_unlabelled(line))
        if name:
            below = lines[number + 1 : number + 1 + _MOST_LINES_OF_A_VALUE]
            count = _lines_of_value(line, line[name.end() :], below)
            hidden_until = max(hidden_until, number + 1 + count)
        yield line[:end], line[end:]


def _lines_of_value(line: str, rest: str, below: list[str]) -> int:
    """How many of the lines below a secret's name may hold its value."""
    if below and _RULE.fullmatch(_unlabelled(below[0])):  # it heads a table's column
        return next((n for n, row in enumerate(below) if not _unlabelled(row).strip()), len(below))
    if not _OPEN_END.search(rest[-200:]):
        return 0
    first = next((n for n, each in enumerate(below) if _unlabelled(each).strip()), 0)
    # A sentence may end in such a name, as Slurm's "Invalid job credential" does.
    if not rest.strip() and all(
        len(each.split()) > 2 for each in [line, *below[first : first + 1]]
    ):
        return 0
    ends = (n for n in range(first + 1, len(below)) if _indent(below[n]) <= _indent(line))
    return next(ends, len(below))


def _unlabelled(line: str) -> str:
    return _LABEL.sub("", line, count=1)


def _indent(line: str) -> int:
    text = _unlabelled(line)
    return len(text) - len(text.lstrip())


def _key_detector() -> Callable[[str], bool]:
    # Imported here, so that doctor starts sooner.
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString

    plugins: Iterable[type] = get_mapping_from_secret_type_to_class().values()
    kinds = (kind for kind in plugins if kind.__name__ != "IPPublicDetector")
    forms = [_KEY_FORMS, *(form for kind in kinds for form in getattr(kind(), "denylist", ()))]
    entropy_of = Base64HighEntropyString().calculate_shannon_entropy

    @functools.lru_cache(maxsize=4096)
    def is_key(word: str) -> bool:
        # Mixed case spares Spack's hashes, and a C++ symbol starts with _Z.
        runs = re.findall(r"[A-Za-z0-9+]{24,}", word)
        mixed = (run for run in runs if run not in (run.lower(), run.upper()))
        is_random = not word.startswith("_Z") and any(
            entropy_of(run) > _RANDOM_ENTROPY for run in mixed
        )
        return is_random or any(form.search(word) for form in forms)

    return is_key


class Redactor:
    def __init__(self, variables: Mapping[str, str], secrets: list[str]) -> None:
        """Also removes, wherever they stand, `secrets` and the values of secret variables."""
        named = [value for name, value in variables.items() if has_secret_name(name)]
        known = {value for value in (*named, *secrets) if len(value) >= _SHORTEST_SECRET}
        self._known = sorted(known, key=len, reverse=True)
        self._is_key = _key_detector()

    def __call__(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, REMOVED)
            # A finding shortens long lines, maybe in the middle of it.
            text = re.sub(rf"{re.escape(value[:_SHORTEST_SECRET])}\S{{0,200}}\.\.\.", REMOVED, text)
        text = _USER_IN_URL.sub(REMOVED, _PRIVATE_KEY.sub(REMOVED, text))
        text = _LONG_WORD.sub(lambda word: REMOVED if self._is_key(word[0]) else word[0], text)
        return "\n".join(
            f"{kept} {REMOVED}" if dropped.strip() else kept for kept, dropped in _split_lines(text)
        )
