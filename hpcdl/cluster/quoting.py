"""Turns any text into one literal word of bash, of an #SBATCH line, of Lua or of Tcl."""

from __future__ import annotations

import os
import re
import shlex

# Plain single quotes serve for these; around the rest they draw shellcheck's warnings.
_PLAIN_SHELL_TEXT = re.compile(r"[\w @%+=:,./\"#&()*;<>?\[\]^{|}!-]*")
_PLAIN_DIRECTIVE_TEXT = re.compile(r"[\w@%+=:,./-]+")


def shell_word(text: str | os.PathLike[str]) -> str:
    """Always one line, so that no value can end a here-document or start a directive."""
    text = os.fspath(text)
    if _PLAIN_SHELL_TEXT.fullmatch(text):
        return shlex.quote(text)
    return "$'" + "".join(map(_shell_escape, text)) + "'"


def _shell_escape(character: str) -> str:
    if character in "\\'":
        return "\\" + character
    if character.isalnum() or " " <= character <= "~":
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def directive_word(text: str) -> str:
    """sbatch is no shell: `#` ends a bare word, and backslash escapes inside any quotes."""
    if _PLAIN_DIRECTIVE_TEXT.fullmatch(text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def lua_string(text: str | os.PathLike[str]) -> str:
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03d}"
        for byte in os.fsencode(text)
    )
    return '"' + "".join(characters) + '"'


def tcl_string(text: str | os.PathLike[str]) -> str:
    """Always ASCII, so that the user's locale does not change the bytes that come out."""
    raw = os.fsencode(text)
    escaped = re.sub(rb'[\\"$\[\]{}]|[^ -~]', lambda byte: b"\\%03o" % ord(byte[0]), raw)
    quoted = f'"{escaped.decode()}"'
    return quoted if raw.isascii() else f"[encoding convertfrom {quoted}]"
