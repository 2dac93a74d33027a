"""What the scanner keeps of a log. Repeats are folded, so that it stays small."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field

from hpcdl.doctor.logs.labels import MOST_RANKS
from hpcdl.doctor.logs.rule_files import Kind, Matcher

CLOSE_LINES = 5
"""So few ordinary lines between two messages do not show that the job went on."""
FACTS = (Kind.HINT, Kind.NOTE, Kind.WARNING)
"""These hold for the whole job, wherever they stand in its logs."""

_FIRST_KEPT, _LAST_KEPT = 50, 200
_SURVIVABLE = (Kind.CAUSE, Kind.SUSPECT, Kind.EXCEPTION, Kind.ERROR)
_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+")
_SIGNALS_BY_WORDS = {signal.strsignal(each): each for each in signal.Signals}


@dataclass(eq=False)
class Log:
    name: str
    order: int
    lines: int = 0
    ordinary_lines: int = 0
    damage: str = ""


@dataclass(eq=False)
class Event:
    matcher: Matcher
    log: Log
    line: int
    progress: int
    """The ordinary lines before it: the only clock that all logs have."""
    text: str
    fields: dict[str, str] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    """Those that the message is about; unless it names them, those that wrote it."""
    context: list[str] = field(default_factory=list)
    """Frames, and the exceptions that led to this one."""
    ends_traceback: bool = False
    count: int = 1

    @property
    def kind(self) -> Kind:
        return self.matcher.kind

    @property
    def is_fatal_stall(self) -> bool:
        return self.kind is Kind.STALL and not {"fatal", "ends_now"}.isdisjoint(self.fields)

    @property
    def is_symptom(self) -> bool:
        return self.matcher.rule.symptom_lines > 0

    @property
    def position(self) -> tuple[int, int]:
        return self.log.order, self.line

    @property
    def lines_after(self) -> int:
        return self.log.ordinary_lines - self.progress

    def lines_until(self, later: Event) -> int:
        return later.progress - self.progress if later.log is self.log else self.lines_after


def signal_in(fields: dict[str, str]) -> str | None:
    """Launchers write a signal as -11, 139, 11, SIGSEGV or Segmentation fault."""
    word = fields.get("signal", "")
    if word.startswith("SIG"):
        return word
    number = _SIGNALS_BY_WORDS.get(word, 0) or (int(word) if word.isdecimal() else 0)
    if not number and re.fullmatch(r"-?[0-9]{1,3}", fields.get("code", "")):
        code = int(fields["code"])
        number = -code if code < 0 else code - 128
    return next((each.name for each in signal.Signals if each == number), None)


class EventStore:
    def __init__(self) -> None:
        self._by_rule: dict[str, dict[object, Event]] = defaultdict(dict)
        self._runs = 0

    def add(self, event: Event) -> None:
        for name in event.matcher.rule.ends:
            self._end(name, event)
        if event.kind is Kind.ROUTINE:
            return
        self._runs += event.kind is Kind.RECOVERY or event.matcher.rule.restarts
        events = self._by_rule[event.matcher.name]
        key = self._key(event)
        known = events.get(key)
        if known and not self._supersedes(event, known):
            known.count += 1
            if len(known.ranks) < MOST_RANKS:
                known.ranks |= event.ranks
            known.fields = event.fields | known.fields
            known.context = known.context or event.context
            known.ends_traceback |= event.ends_traceback
            return
        if known:
            event.count += known.count
        elif len(events) >= _FIRST_KEPT + _LAST_KEPT:
            del events[list(events)[_FIRST_KEPT]]
        events[key] = event

    def all(self) -> list[Event]:
        events = (event for events in self._by_rule.values() for event in events.values())
        return sorted(events, key=lambda event: event.position)

    def _key(self, event: Event) -> object:
        if event.kind in FACTS:
            return event.fields.get("name")
        is_unknown = event.kind in (Kind.EXCEPTION, Kind.ERROR) or (
            event.kind is Kind.SUSPECT and not event.matcher.rule.fix
        )
        wording = _NUMBERS.sub("", event.text) if is_unknown else event.fields.get("signal")
        return event.log, self._runs, event.fields.get("rank"), wording

    @staticmethod
    def _supersedes(event: Event, known: Event) -> bool:
        """The job went on after the earlier one, or a stall has lasted longer."""
        if event.kind is Kind.STALL:
            return not known.is_fatal_stall
        if "over" in known.fields:
            return True
        return event.kind in _SURVIVABLE and known.lines_until(event) > CLOSE_LINES

    def _end(self, name: str, by: Event) -> None:
        for event in self._by_rule[name].values():
            if by.fields.get("operation") in (None, event.fields.get("operation")):
                event.fields["over"] = "yes"
