"""Splits a reply into content and tool calls, as it arrives. Its grammar has fixed the layout."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenlift.text.tools import CallFormat


class CallPiece(NamedTuple):
    number: int  # of the call in its reply
    name: str | None  # in a call's first piece
    arguments: str


class CallLayout(NamedTuple):
    form: CallFormat
    names: Sequence[str]
    may_follow_text: bool  # otherwise calls begin the reply, or there are none
    may_be_bare: bool  # they may begin without the marker


class CallParser:
    def __init__(self, layout: CallLayout) -> None:
        self.num_calls = 0
        self._heads = {layout.form.head(name): name for name in layout.names}
        self._signs = [layout.form.marker, *(self._heads if layout.may_be_bare else ())]
        self._may_follow_text = layout.may_follow_text
        self._unread = ""
        self._has_begun = self._is_in_arguments = self._is_in_string = self._is_escaped = False
        self._depth = 0

    def push(self, text: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        self._unread += text
        content = "" if self._has_begun else self._take_content(is_last)
        pieces: list[CallPiece] = []
        while self._has_begun and self._unread:
            name = None
            if not (self._is_in_arguments or (name := self._take_head())):
                break
            pieces.append(CallPiece(self.num_calls - 1, name, self._take_arguments()))
        return content, pieces

    def _take_content(self, is_last: bool) -> str:
        """All that comes before a sign of calls, or before what could still become one."""
        text = self._unread
        for start in range(len(text) if self._may_follow_text else min(1, len(text))):
            rest = text[start:]
            self._has_begun = rest.startswith(tuple(self._signs))
            if self._has_begun or (not is_last and any(s.startswith(rest) for s in self._signs)):
                self._unread = rest
                return text[:start]
        if text and not self._may_follow_text:
            self._signs = []
        self._unread = ""
        return text

    def _take_head(self) -> str | None:
        found = [(at, head) for head in self._heads if (at := self._unread.find(head)) >= 0]
        if not found:
            return None
        at, head = min(found)
        self._unread, self._is_in_arguments = self._unread[at + len(head) :], True
        self.num_calls += 1
        return self._heads[head]

    def _take_arguments(self) -> str:
        text, end = self._unread, 0
        while end < len(text) and self._is_in_arguments:
            character, end = text[end], end + 1
            if self._is_escaped or character == "\\":
                self._is_escaped = not self._is_escaped
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif character in "{}" and not self._is_in_string:
                self._depth += 1 if character == "{" else -1
                self._is_in_arguments = self._depth > 0
        self._unread = text[end:]
        return text[:end]
