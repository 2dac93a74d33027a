"""Finds the lines that the rules know, without looking at each line in Python."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping

from hpcdl.doctor.logs import labels, tracebacks
from hpcdl.doctor.logs.events import Event, EventStore, Log, signal_in
from hpcdl.doctor.logs.rule_files import Kind, Matcher, joined

_DIGITS = b"0123456789abcdef"
_BYTES_BEFORE_CUE, _BYTES_AFTER_CUE = 1000, 3000
_LOOKAHEAD_BYTES = 16384
_STACK_LINES = 100
_SHOWN_FRAMES = 3
_MOST_SHAPES = 1000
_WITHOUT_VALUES = bytes.maketrans(b"123456789", b"0" * 9)
# Lines that come with a failure, and so do not show that the job went on.
_CHATTER = ("hpcdl: ", "hpcdl run: ", "horovodrun: ", "srun: ", "frame #", '  File "')
# The same, but in such numbers that they are only counted.
_DEBUG_OUTPUT = b" NCCL INFO "
_STRUCTURE = (tracebacks.HEADER, tracebacks.IGNORED, *tracebacks.CHAIN_LINKS, *_CHATTER)


class Scanner:
    def __init__(self, matchers: Mapping[str, Matcher]) -> None:
        self.store = EventStore()
        self.logs: list[Log] = []
        self.matchers = list(matchers.values())
        self.by_signal = {name: each for each in self.matchers for name in each.rule.signals}
        self.for_exceptions = next((m for m in self.matchers if m.kind is Kind.EXCEPTION), None)
        cues = {cue.encode() for matcher in self.matchers for cue in matcher.cues}
        cues.update(cue.encode() for cue in _STRUCTURE)
        self._alphabet = set(b"".join(cues))
        self._words = {
            cue: sorted(cue.translate(None, _DIGITS).split(), key=len, reverse=True) for cue in cues
        }

    def scan(self, name: str, blocks: Iterable[bytes]) -> Log:
        log = Log(name, len(self.logs))
        self.logs.append(log)
        reader = _LogReader(self, log)
        for block, following in _with_lookahead(blocks):
            reader.read(block, following, self._cues_in(block))
        return log

    def _cues_in(self, block: bytes) -> list[bytes]:
        """Without their digits, a block's thousands of lines have few different words."""
        lines = b" ".join(set(block.translate(None, _DIGITS).splitlines()))
        vocabulary = b" ".join(set(lines.split()))
        # A dump is one long word, but lacks most characters.
        absent = {character for character in self._alphabet if character not in block}
        return [
            cue
            for cue, words in self._words.items()
            if absent.isdisjoint(cue) and all(word in vocabulary for word in words) and cue in block
        ]


class _LogReader:
    def __init__(self, scanner: Scanner, log: Log) -> None:
        self._scanner = scanner
        self._log = log
        self._file_rank = labels.rank_of_file(log.name)
        self._tracebacks = tracebacks.Tracebacks()
        self._last_exceptions: dict[int | None, Event] = {}
        self._known_lines = 0
        self._last_known_line = 0
        self._text = b""
        self._harmless_shapes: set[bytes] = set()
        self._candidates: list[tuple[str, Matcher]] = []

    def read(self, block: bytes, following: bytes, cues: list[bytes]) -> None:
        counted = 0
        if cues or self._tracebacks.any_is_open:
            self._text = (block + following).replace(b"\r", b"\n")
            present = {cue.decode() for cue in cues}
            self._candidates = [
                (cue, each)
                for each in self._scanner.matchers
                for cue in each.cues
                if cue in present
            ]
            for start, end in self._lines_to_read(len(block), cues):
                self._count_lines(block, counted, start)
                counted = start
                self._read_line(start, end)
        self._count_lines(block, counted, len(block))
        self._log.ordinary_lines = self._log.lines - self._known_lines

    def _count_lines(self, block: bytes, start: int, end: int) -> None:
        lines = block.count(b"\n", start, end)
        self._log.lines += lines
        self._known_lines += min(block.count(_DEBUG_OUTPUT, start, end), lines)

    def _lines_to_read(self, size: int, cues: list[bytes]) -> Iterator[tuple[int, int]]:
        """Those with a cue, and all while a traceback is open. Of a long one, a part."""
        text = self._text
        hits = sorted(hit for cue in cues for hit in _occurrences(text, cue, size))
        at = 0
        while at < size:
            if self._tracebacks.any_is_open and (at == 0 or text[at - 1 : at] == b"\n"):
                start = hit = at
            elif (index := bisect.bisect_left(hits, at)) < len(hits):
                hit = hits[index]
                floor = max(at - _BYTES_BEFORE_CUE // 2, hit - _BYTES_BEFORE_CUE, 0)
                start = text.rfind(b"\n", floor, hit) + 1 or floor
            elif self._tracebacks.any_is_open and (at := text.find(b"\n", at, size) + 1):
                continue
            else:
                return
            end = text.find(b"\n", hit, hit + _BYTES_AFTER_CUE)
            if end < 0:
                end = hit + _BYTES_AFTER_CUE
                at = end - _BYTES_BEFORE_CUE // 2  # a cue may straddle the cut
            else:
                at = end + 1
            yield start, end

    def _read_line(self, start: int, end: int) -> None:
        raw = self._text[start:end]
        # A measurement with the word "error" may be on each of a million lines.
        shape = raw.translate(_WITHOUT_VALUES)
        if shape in self._harmless_shapes and not self._tracebacks.any_is_open:
            return
        line = labels.split_label(raw.decode(errors="ignore"))
        part = self._tracebacks.feed(line.rank, line.text)
        # The source line of a frame may quote any message.
        is_source = part is True and not line.text.startswith('  File "')
        event = None if is_source else self._event_for(line, end)
        if isinstance(part, tracebacks.Traceback):
            event = self._exception(event, line, part)
        if event:
            self._scanner.store.add(event)
        is_known = part or event or any(cue in line.text for cue in _CHATTER)
        is_counted = self._last_known_line > self._log.lines or _DEBUG_OUTPUT in raw
        if is_known and not is_counted:
            self._last_known_line = self._log.lines + 1
            self._known_lines += 1
        elif not is_known and not any(
            cue in line.text for cue, each in self._candidates if each.kind is not Kind.ERROR
        ):
            if len(self._harmless_shapes) > _MOST_SHAPES:
                self._harmless_shapes.clear()
            self._harmless_shapes.add(shape)

    def _event_for(self, line: labels.Line, end: int) -> Event | None:
        found = None
        for cue, matcher in self._candidates:
            if cue not in line.text or matcher.kind is Kind.EXCEPTION:
                continue
            if found and matcher.kind is not Kind.HINT:
                continue
            lines = [line.text, *self._lines_after(line, end, matcher.rule.lines)]
            if not (match := matcher.search(joined(lines))):
                continue
            fields = {name: value for name, value in match.groupdict().items() if value}
            event = self._event(matcher, line, fields)
            if matcher.kind is Kind.HINT:
                self._scanner.store.add(event)
                continue
            found = event
            if matcher.rule.lines:
                event.text = match.string[: max(match.end(), len(line.text))]
            if matcher.rule.stack:
                frames = tracebacks.stack_after(self._lines_after(line, end, _STACK_LINES))
                event.context = (tracebacks.users_frames(frames) or frames)[-_SHOWN_FRAMES:]
                if place := tracebacks.place_of(frames):
                    fields["place"] = place
        return found

    def _event(self, matcher: Matcher, line: labels.Line, fields: dict[str, str]) -> Event:
        if name := signal_in(fields):
            fields["signal"] = name
            if matcher.kind is Kind.EXIT or matcher.rule.signals:
                matcher = self._scanner.by_signal.get(name, matcher)
        if "rank" in fields:
            ranks = labels.ranks_in(fields["rank"])
        else:
            writers = (labels.rank_named_in(line.text), line.rank, self._file_rank)
            ranks = set(itertools.islice((rank for rank in writers if rank is not None), 1))
        progress = max(self._log.lines - self._known_lines, 0)
        return Event(matcher, self._log, self._log.lines + 1, progress, line.text, fields, ranks)

    def _exception(
        self, event: Event | None, line: labels.Line, traceback: tracebacks.Traceback
    ) -> Event | None:
        if traceback.is_ignored:
            return None
        earlier = self._last_exceptions.pop(line.rank, None) if traceback.is_chained else None
        if event is None or event.kind in (Kind.SUSPECT, Kind.ERROR):
            # What a rank raises while it handles the loss of a peer is an after-effect too.
            is_effect = earlier and earlier.kind is Kind.EFFECT
            matcher = earlier.matcher if earlier and is_effect else self._scanner.for_exceptions
            if matcher is None:
                return event
            event = self._event(matcher, line, {})
        event.ends_traceback = True
        if "rank" not in event.fields:  # else the frames are those of the rank that reports it
            event.context = traceback.frames
            if traceback.place:
                event.fields.setdefault("place", traceback.place)
        if earlier:
            event.fields["follows"] = earlier.text
            earlier.fields["handled"] = "yes"
            if "place" not in event.fields and "place" in earlier.fields:
                event.fields["place"], event.context = earlier.fields["place"], earlier.context
        if len(self._last_exceptions) > tracebacks.MOST_WRITERS:
            self._last_exceptions.clear()
        self._last_exceptions[line.rank] = event
        return event

    def _lines_after(self, line: labels.Line, end: int, count: int) -> list[str]:
        """Those with the same label, and without it."""
        if not count:
            return []
        lines = self._text[end + 1 : end + _LOOKAHEAD_BYTES].decode(errors="ignore").split("\n")
        if line.rank is None:
            # A time stamp may be on each line, or only on the first of a message.
            size = len(line.label)
            return [
                text[size:] if size and len(labels.split_label(text).label) == size else text
                for text in lines[:count]
            ]
        split = map(labels.split_label, lines)
        return list(itertools.islice((x.text for x in split if x.rank == line.rank), count))


def _occurrences(text: bytes, cue: bytes, size: int) -> Iterator[int]:
    at = text.find(cue, 0, size)
    while at >= 0:
        yield at
        at = text.find(cue, at + len(cue), size)


def _with_lookahead(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    previous = None
    for block in blocks:
        if previous is not None:
            yield previous, block[:_LOOKAHEAD_BYTES]
        previous = block
    if previous is not None:
        yield previous, b""
