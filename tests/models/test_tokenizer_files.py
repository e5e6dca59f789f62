"""Tokenizers as repositories ship them, against the libraries that their makers use."""

import base64
import json

import pytest
import sentencepiece
import tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import models, pre_tokenizers

from tests import tiny
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.protocol.errors import SetupError
from tokenlift.text.tokenizer import Tokenizer

TEXT = "then the lazy señor, 日本 🙂"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    return tmp_path


def save_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {
        "pattern": r" ?\S+|\s+",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": len(pieces) + 30,
        "default_num_special_tokens": 30,
        "version": "v3",
    }
    (file := folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    return file


def test_tekken_alone_gives_the_tokens_and_the_template(folder):
    theirs = MistralTokenizer.from_file(save_tekken(folder))
    ours = Tokenizer(load_tokenizer(folder), 0)
    assert ours.encode(TEXT) == theirs.instruct_tokenizer.tokenizer.encode(TEXT, True, False)
    messages = [{"role": "user", "content": TEXT}]
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert ours.pretrained.apply_chat_template(messages, return_dict=False) == expected


def test_tokenizer_json_is_used_where_tekken_lies_beside_it(folder):
    save_tekken(folder)
    (theirs := tiny.byte_level_tokenizer()).save_pretrained(folder)
    assert Tokenizer(load_tokenizer(folder), 0).encode(TEXT) == theirs.encode(TEXT)


def test_a_tokenizer_json_beside_tekken_splits_text_as_tekken_does(folder):
    """Mistral Small 3.1 ships Llama's pattern, which takes 'T for a contraction."""
    save_tekken(folder)
    backend = tokenizers.Tokenizer(models.BPE({str(i): i for i in range(100_001)}, []))
    split = pre_tokenizers.Split(tokenizers.Regex(r"(?i:'t)|\p{L}+|."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, False, False)]
    )
    backend.save(str(folder / "tokenizer.json"))
    pieces = load_tokenizer(folder).backend_tokenizer.pre_tokenizer.pre_tokenize_str("'The")
    assert [piece for piece, _ in pieces] == ["'The"]


def test_a_sentencepiece_model_needs_no_tokenizer_json(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.CORPUS]),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        minloglevel=2,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ours = Tokenizer(load_tokenizer(folder), 0)
    assert (tokens := ours.encode(TEXT)) == theirs.encode(TEXT, add_bos=True)
    assert ours.vocabulary.decode(tokens[1:]) == TEXT


def test_a_folder_without_a_tokenizer_is_refused(folder):
    with pytest.raises(SetupError, match="tokenizer"):
        load_tokenizer(folder)
