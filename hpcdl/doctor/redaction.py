"""Removes secrets from text that is to leave the cluster."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

REMOVED = "[removed]"
_SHORTEST_SECRET = 6
_WORDS = (
    r"(?:token(?!s|iz|_?(?:id|count|type|len))|secret|passw(?:or)?d|passphrase|credential|cookie"
    r"|authorization|signature|(?:api|access|private|secret|auth|account|licen[cs]e)[-_]?key"
    r"|(?<=[-_])(?:key|(?<!ward.)pass|pwd|pat|jwt|auth|dsn|webhook)(?![a-z])"
    r"|\b(?:sig|pwd)(?==))"
)
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
# Megatron lists its arguments with rows of dots.
_IS = r"""\\?["']?[ \t]*(?:=|:(?!:)|\.{3,})[ \t]*"""
_OPAQUE = r"(?=[\w+/-]*\d)(?=[\w+/-]*[a-z])\w[\w+/=-]{11,}"
_ASSIGNED = re.compile(rf"""{_WORDS}[\w.-]{{0,40}}{_IS}["']?({_OPAQUE})""", re.IGNORECASE)
_VALUE = r"""(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|[^\s&])+"""
# Each keeps its group 1 and loses the rest.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"()-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]{0,16384}?(?:-----END [A-Z ]*-----|\Z)",
        r"(\b(?:bearer|basic) )(?=[\w+/=.~-]*[\d=_-])[\w+/=.~-]{8,}",
        r"(://)(?:[^/\s:]{0,256}:[^\s'\"]{1,256}|[^/\s@]{1,256})(?=@)",
        r"(\b(?:authorization|cookie): )[^\n'\"]+",
        rf"({_WORDS}[\w.-]{{0,40}}{_IS})(?!\[removed]){_VALUE}",
        rf"""(--[\w-]{{0,40}}?{_WORDS}[\w-]{{0,40}}(?:[ \t]+|["'],\s*))(?!-|\[removed]){_VALUE}""",
        rf"""({_WORDS}[ \t]+|\bkey{_IS}["']?){_OPAQUE}""",
        rf"(\b(?:sshpass|mysql|login)\b.{{0,100}}? (?-i:-p) ?|\bcurl\b.{{0,200}}? -u ?){_VALUE}",
        r"(wandb login (?:--\S+ )*)\w{20,}",
        r"(https://(?:hooks\.slack\.com|discord\.com/api/webhooks)/)\S+",
    )
]
_KNOWN_FORMS = re.compile(
    r"\b(?:(?:hf|gh[pousr]|github_pat|wandb_v1)_\w{20,}|(?:sk|glpat|xox[a-z]|pypi)-[\w-]{20,}"
    r"|nvapi-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)


def has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(text: str) -> Iterator[str]:
    """What a script gives to a secret's name may stand in the log without that name."""
    return (match[1] for match in _ASSIGNED.finditer(text))


class Redactor:
    def __init__(self, variables: Mapping[str, str], secrets: list[str]) -> None:
        """Also removes, wherever they stand, `secrets` and the values of secret variables."""
        named = [value for name, value in variables.items() if has_secret_name(name)]
        known = {value for value in (*named, *secrets) if len(value) >= _SHORTEST_SECRET}
        self._known = sorted(known, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, REMOVED)
            # A finding shortens long lines, maybe in the middle of it.
            text = re.sub(rf"{re.escape(value[:_SHORTEST_SECRET])}\S{{0,200}}\.\.\.", REMOVED, text)
        for pattern in _PATTERNS:
            text = pattern.sub(lambda match: match[1] + REMOVED, text)
        return _KNOWN_FORMS.sub(REMOVED, text)
