"""The bytes that each token prints. Text is decoded from these, so no token needs its context."""

import json
import re
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# These print even where they are control tokens, because they give a reply its structure. So do
# those of the model's reply format.
_MARKERS = {"<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the model's, which may be padded past the tokenizer's."""
        decoder = json.loads(tokenizer.to_str())["decoder"] or {}
        steps = decoder.get("decoders", [decoder])
        kinds = {step.get("type") for step in steps}
        spell = _spell_byte_level if "ByteLevel" in kinds else _spell_sentencepiece
        # SentencePiece puts a space before a text's first word, and takes it off again.
        self.strips_first_space = any(
            step.get("type") == "Strip" or step.get("prepend_scheme") in ("always", "first")
            for step in steps
        )

        added = tokenizer.get_added_tokens_decoder()
        self.control_tokens = {i: token.content for i, token in added.items() if token.special}
        self.control_token_of = {spelling: i for i, spelling in self.control_tokens.items()}
        self.added_token_of = {token.content: i for i, token in added.items()}
        self.bytes_of = [b""] * max(size, tokenizer.get_vocab_size())
        self.longest_spelling = 1
        for spelling, token in tokenizer.get_vocab().items():
            self.longest_spelling = max(self.longest_spelling, len(spelling))
            prints = token not in self.control_tokens or spelling in _MARKERS
            if prints and token < len(self.bytes_of):
                self.bytes_of[token] = spelling.encode() if token in added else spell(spelling)

    def print_markers(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token in self.control_tokens and token < len(self.bytes_of):
                self.bytes_of[token] = self.control_tokens[token].encode()

    def printed(self, token: int, skips_special: bool | None) -> bytes:
        """The token's bytes. A request may ask to print all control tokens, or to skip them all."""
        if skips_special is None or token not in self.control_tokens:
            return self.bytes_of[token]
        return b"" if skips_special else str(self.control_tokens[token]).encode()

    def name_of(self, token: int) -> str:
        """How a token is shown by itself. One that holds part of a character shows its bytes."""
        if token in self.control_tokens:
            return str(self.control_tokens[token])
        data = self.bytes_of[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def spell_out(self, tokens: Iterable[int]) -> Iterator[bytes]:
        """The bytes of a whole text, token by token, with its control tokens written out."""
        is_start = self.strips_first_space
        for token in tokens:
            if token in self.control_tokens:
                yield self.control_tokens[token].encode()
            else:
                data = self.bytes_of[token]
                yield data.removeprefix(b" ") if is_start else data
                is_start = False

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.spell_out(tokens)).decode(errors="replace")


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(0x100) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


_BYTE_OF_CHARACTER = _byte_of_character()


def _spell_byte_level(spelling: str) -> bytes:
    try:
        return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
    except KeyError:
        return spelling.encode()


def _spell_sentencepiece(spelling: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
