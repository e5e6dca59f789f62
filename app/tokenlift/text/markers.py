"""Keeps a user's text from placing a marker: a token that gives a conversation its structure.

Before a template runs, each character that could begin a marker is disguised in all that the
caller wrote. However the template then cuts and joins that text, every marker in the result is
the template's own. The disguises come off when the prompt is tokenized.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property

import tokenizers

from tokenlift.text.tokenizer import Tokenizer, encode_with

_TAG = re.compile(r"<[^<>\n'\"]+>|\[[^\[\]\n'\"]+\]")
_THINKING = re.compile(r"think|thought|reason|inner_", re.I)
# Gemma has a token for each of these, and saw them in ordinary text.
_HTML = re.compile(
    r"</?(a|b|i|s|u|em|strong|su[bp]|code|blockquote|h[1-6]|html|body|div|span|img|iframe|footer"
    r"|ul|li|table|caption|t(head|body|foot|r|h|d))>"
)


class Markers:
    """A tokenizer's markers. Many don't flag them all as special, so spelling counts too."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._token_of = {
            added.content: token
            for token, added in tokenizer.backend.get_added_tokens_decoder().items()
            if added.special or _is_marker(added.content, template)
        }
        self._spelling_of = {token: spelling for spelling, token in self._token_of.items()}
        self._marker = re.compile(_any_of(self._token_of))

        # A disguise is made of digits, since those pass unchanged through a template's filters.
        nonce, firsts = _digits(), sorted({spelling[0] for spelling in self._token_of})
        self._disguises = {first: f"{nonce}{index:03}" for index, first in enumerate(firsts)}
        # A tag that is plain text stays as it is, since the template may look for it.
        plain = {tag for tag in _TAG.findall(template) if not self._overlaps_a_marker(tag)}
        thinking = {one for one in self._token_of if _is_thinking_tag(one, template)}
        self._start = self._marker_starts(kept=plain)
        self._start_in_reply = self._marker_starts(kept=plain | thinking)

    def disguise(self, text: str, is_reply: bool = False) -> str:
        """An earlier reply keeps its thinking tags, which the template strips or shows."""
        start = self._start_in_reply if is_reply else self._start
        return start.sub(lambda match: self._disguises[match[0]], text)

    def count_starts(self, text: str) -> int:
        """How many characters of the text would get a disguise, which is 19 times as long."""
        return sum(1 for _ in self._start.finditer(text))

    def reveal(self, text: str) -> str:
        for character, disguise in self._disguises.items():
            text = text.replace(disguise, character)
        return text

    def encode(self, rendered: str, max_tokens: int | None = None) -> list[int]:
        """Only the markers that aren't disguised become their tokens."""
        tokens = self._tokenizer.encode(self.reveal(rendered), max_tokens, add_bos=False)
        placed = [self._token_of[spelling] for spelling in self._marker.findall(rendered)]
        if [token for token in tokens if token in self._spelling_of] == placed:
            return tokens
        _, secret, _ = self._renamed
        text = self.reveal(self._marker.sub(lambda match: secret + match[0], rendered))
        return self._encode_renamed(text, max_tokens)

    def encode_as_text(self, text: str, max_tokens: int | None = None) -> list[int]:
        """No marker in this text becomes its token."""
        tokens = self._tokenizer.encode(text, max_tokens, add_bos=False)
        is_plain = self._spelling_of.keys().isdisjoint(tokens)
        return tokens if is_plain else self._encode_renamed(text, max_tokens)

    def _encode_renamed(self, text: str, max_tokens: int | None) -> list[int]:
        """Only the markers that follow the secret become their tokens."""
        backend, _, original_of = self._renamed
        tokens: list[int] = []
        unknown = self._tokenizer.pretrained.unk_token_id
        for token in encode_with(backend, text, max_tokens, adds_special_tokens=False):
            if token in original_of or token not in self._spelling_of or token == unknown:
                tokens.append(original_of.get(token, token))
            else:  # the ordinary vocabulary spells this marker too
                for character in self._spelling_of[token]:
                    tokens += self._tokenizer.encode_exactly(character.encode())
        return tokens

    def _marker_starts(self, kept: set[str]) -> re.Pattern[str]:
        """Matches a character that could begin a marker, unless it begins one of `kept`."""

        def rests(first: str, texts: Iterable[str]) -> str:
            """A regex for what follows `first` in those of the texts that begin with it."""
            return _any_of(text[1:] for text in texts if text[0] == first)

        # `<` and `[` are always disguised. A template may compare other characters, so those are
        # disguised only where a whole marker follows.
        starts = [
            f"{re.escape(first)}(?!{rests(first, kept)})"
            + ("" if first in "<[" else f"(?={rests(first, self._token_of)})")
            for first in self._disguises
        ]
        return re.compile("|".join(starts) or "(?!)")

    def _overlaps_a_marker(self, tag: str) -> bool:
        return bool(self._marker.search(tag)) or any(tag in one for one in self._token_of)

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, str, dict[int | None, int]]:
        """A copy of the tokenizer that knows each marker only with a secret before it.

        Also the secret, and the original id of each of the copy's added tokens.
        """
        saved, secret = json.loads(self._tokenizer.backend.to_str()), f"q{secrets.token_hex(12)}"
        for added in saved["added_tokens"]:
            if added["content"] in self._token_of:
                added.update(content=secret + added["content"], normalized=False, single_word=False)
        copy = tokenizers.Tokenizer.from_str(json.dumps(saved))
        ids = {copy.token_to_id(added["content"]): added["id"] for added in saved["added_tokens"]}
        return copy, secret, ids


def _is_marker(spelling: str, template: str) -> bool:
    if spelling in template:
        return not (spelling[0].isalnum() or spelling.isspace())
    return spelling[0] + spelling[-1] in ("<>", "[]") and not _HTML.fullmatch(spelling)


def _is_thinking_tag(spelling: str, template: str) -> bool:
    is_split_on = any(f"split({quote}{spelling}{quote}" in template for quote in "'\"")
    return is_split_on or bool(_THINKING.search(spelling))


def _any_of(texts: Iterable[str]) -> str:
    """A regex that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) if longest_first else "(?!)"


def _digits() -> str:
    """A nonce whose first digit occurs once, so a user's digits before it can't shift a match."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(15))
