"""Turns a reply's bytes into text that is safe to send."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and whatever could still turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = (), keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.num_characters = 0  # decoded so far, sent or not
        self.stop: str | None = None  # the stop string that ended the text

    @property
    def has_stopped(self) -> bool:
        return self.stop is not None

    def push(self, data: bytes, may_stop: bool = True, is_last: bool = False) -> str:
        """The text that these bytes release. All after a stop string is dropped."""
        new = self._decoder.decode(data, is_last)
        self.num_characters += len(new)
        if not self._stops:
            return new
        text = self._held + new
        if may_stop:
            # A match must end in the new text. An earlier one came before stops were allowed.
            found = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in self._stops)
            if cuts := [(at + self._keeps_stop * len(s), s) for at, s in found if at >= 0]:
                end, self.stop = min(cuts)
                return text[:end]
        safe = len(text) if is_last else self._first_unsafe(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_unsafe(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
