"""A text that is tokenized in pieces, against the same text in one call."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from tokenlift.text import pieces
from tokenlift.text.tokenizer import TooLong, encode_with

PROSE = Path(pieces.__file__).parents[1].joinpath("bench/prose.txt").read_text()
RUNS = [
    "a",
    " ",
    "\n",
    "7",
    "12",
    "ab",
    " \n",
    "-",
    "語",
    "\N{ARABIC-INDIC DIGIT ONE}",
    "😀",
    "<s>",
]


def mixed_text(seed):
    draw, parts = random.Random(seed), []
    for _ in range(40):
        start = draw.randrange(len(PROSE))
        parts.append(PROSE[start : start + draw.randrange(2000)])
        parts.append(draw.choice(RUNS) * draw.choice([1, 7, 300, draw.randrange(6000)]))
        parts.append(str(draw.getrandbits(draw.choice([8, 6000]))))
    return "".join(parts)


def trained(kind):
    """With tokens for runs, so that a piece which starts out of step gives other tokens."""
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "digits in threes":
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
    elif kind == "one word":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    options = {"vocab_size": 900, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(unk_token="</s>", **options)
    else:
        trainer = trainers.BpeTrainer(max_token_length=16, **options)
    samples = [*PROSE.splitlines(), *[run * 40 for run in RUNS] * 20, str(7**900)]
    backend.train_from_iterator(samples, trainer)
    ends = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return backend


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 2000)
    monkeypatch.setattr(pieces, "_OVERLAP", 800)


@pytest.fixture(scope="module")
def smol(smol_model):
    return tokenizers.Tokenizer.from_file(str(smol_model / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["smol", "digits in threes", "one word", "metaspace", "unigram"])
def test_pieces_give_the_tokens_of_the_whole(kind, smol, monkeypatch):
    if kind == "unigram":  # its words must fit in a piece
        monkeypatch.setattr(pieces, "PIECE_LENGTH", 8000)
    backend = smol if kind == "smol" else trained(kind)
    for seed in range(4):
        text, adds = mixed_text(seed), seed > 1
        whole = backend.encode(text, add_special_tokens=adds).ids
        assert encode_with(backend, text, None, adds) == whole


class Watched:
    def __init__(self, backend):
        self.lengths, self._backend = [], backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self._backend.encode_batch(texts, **options)


@pytest.mark.parametrize("run", ["1 ", "a", " ", "語"])
def test_no_call_gets_more_than_a_piece(smol, run):
    encode_with(watched := Watched(smol), run * 20_000, None, False)
    assert max(watched.lengths) == pieces.PIECE_LENGTH


@pytest.mark.parametrize("dropped", ["\x04", "\x04" * 150, "\U00050000"])
@pytest.mark.parametrize("run", ["!", "-", "\N{EM DASH}"])
def test_characters_that_the_tokenizer_drops_repeat_no_token(smol, dropped, run):
    text = "hello world " * 80 + dropped + run * 1800 + " the end" * 300
    assert encode_with(smol, text, None, False) == smol.encode(text, add_special_tokens=False).ids


def test_a_text_with_no_place_to_join_is_refused_before_its_pieces_grow_large(smol):
    with pytest.raises(pieces.Unsplittable):
        encode_with(watched := Watched(smol), "1 " * 500 + "\x04" * 50_000, None, False)
    assert max(watched.lengths) == 2 * pieces.PIECE_LENGTH


def test_a_text_that_cannot_fit_is_not_tokenized_to_its_end(smol):
    with pytest.raises(TooLong):
        encode_with(watched := Watched(smol), "1 " * 500_000, 3000, False)
    assert sum(watched.lengths) < 20_000
