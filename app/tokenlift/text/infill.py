"""Fill-in-the-middle: the prompt that asks a model for the text between a prefix and a suffix."""

from typing import NamedTuple

from tokenlift.text.markers import Markers
from tokenlift.text.tokenizer import Tokenizer


class _Layout(NamedTuple):
    """The markers that stand before the prefix, before the suffix, and before the reply."""

    prefix: str
    suffix: str
    middle: str
    is_suffix_first: bool = False  # the reply then follows the prefix, with no marker between


_LAYOUTS = (
    _Layout("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Layout("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Layout("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Layout("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    _Layout("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Layout("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5
    _Layout("[PREFIX]", "[SUFFIX]", "[MIDDLE]", is_suffix_first=True),  # Mistral
)
# A model may end the middle by ending the file or starting the next, rather than with its EOS.
_ENDS = (
    *("<|endoftext|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)
# SentencePiece may put a space before a text, but not before one that follows this character, which
# merges with nothing.
_LEAD = "\N{WHITE SMILING FACE}"


class Infill:
    def __init__(self, tokenizer: Tokenizer, layout: _Layout) -> None:
        self._tokenizer, self._layout = tokenizer, layout
        self._markers = Markers(tokenizer, "\0".join([*layout[:3], *_ENDS]))
        self._token_of = {
            spelling: token
            for spelling in (*layout[:3], *_ENDS)
            if (token := tokenizer.backend.token_to_id(spelling)) is not None
        }
        self.end_tokens = set(self._token_of.values())
        self._lead = _LEAD if tokenizer.vocabulary.strips_first_space else ""
        self._num_lead_tokens = len(self._markers.encode_as_text(self._lead))

    def encode(self, prefix: str, suffix: str, max_tokens: int, add_bos: bool) -> list[int]:
        """A marker in either text stays text, since the file that is being edited may hold one."""
        layout, has_space = self._layout, self._tokenizer.vocabulary.strips_first_space
        prefix = f" {prefix}" if prefix and has_space else prefix  # as in training
        before = [self._token_of[layout.prefix], *self._encode_unspaced(prefix, max_tokens)]
        after = [self._token_of[layout.suffix], *self._encode_unspaced(suffix, max_tokens)]
        start = self._tokenizer.start_tokens if add_bos else []
        if layout.is_suffix_first:
            return [*start, *after, *before]
        return [*start, *before, *after, self._token_of[layout.middle]]

    def _encode_unspaced(self, text: str, max_tokens: int) -> list[int]:
        return self._markers.encode_as_text(self._lead + text, max_tokens)[self._num_lead_tokens :]


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    """None if the vocabulary has no markers for it."""
    for layout in _LAYOUTS:
        if all(tokenizer.backend.token_to_id(one) is not None for one in layout[:3]):
            return Infill(tokenizer, layout)
    return None
