"""Reads text that is still arriving, so that a parser can be written as if it had all of it.

A parser is a generator that yields whenever it needs more text. What it finds then doesn't depend
on where the text was cut.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TypeAlias, TypeVar

import regex

from tokenlift.text.reply.format import FREE_HOLES, HOLE

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and has not been consumed yet
        self.has_ended = False

    def peek(self, pattern: Pattern) -> Reading["Match | None"]:
        """The match at the start of the text, once no more text could change it."""
        while not self.has_ended and pattern.fullmatch(self.text, partial=True):
            yield
        return pattern.match(self.text)

    def take(self, pattern: Pattern) -> Reading["Match | None"]:
        if match := (yield from self.peek(pattern)):
            self.text = self.text[match.end() :]
        return match

    def is_cut_short(self, pattern: Pattern) -> bool:
        """Whether the text has ended where a match could have gone on."""
        return self.has_ended and bool(pattern.fullmatch(self.text, partial=True))

    def take_until(
        self, stop: Pattern, emit: Callable[[str], None], keeps_rest: bool = True
    ) -> Reading[bool]:
        """Emits all that comes before `stop`, which is not consumed. False if it never comes.

        The text may end in the start of `stop`. That rest is emitted too, if `keeps_rest`.
        """
        while True:
            match = stop.search(self.text, partial=not (self.has_ended and keeps_rest))
            end = match.start() if match else len(self.text)
            emit(self.text[:end])
            self.text = self.text[end:]
            if (is_found := bool(match and not match.partial)) or self.has_ended:
                return is_found
            yield


def compiled(pattern: str) -> Pattern:
    return regex.compile(pattern, regex.DOTALL)


def one_of(texts: Iterable[str], holes: Mapping[str, str] | None = None) -> str:
    """A regex for any of a format's strings, the longest first.

    With `holes`, which has a regex for each, a space after a comma or a colon is optional too.
    """
    regexes = {**FREE_HOLES, **(holes or {})} if holes is not None else None

    def spelled(text: str) -> str:
        if regexes is None:
            return regex.escape(text)
        parts = (regexes.get(part) or regex.escape(part) for part in HOLE.split(text))
        return regex.sub(r"(?<=[,:]\\ )", "?", "".join(parts))

    alternatives = [spelled(text) for text in sorted(set(texts), key=len, reverse=True)]
    return f"(?:{'|'.join(alternatives)})" if alternatives else "(?!)"
