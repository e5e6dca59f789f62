"""Only a chat template's own text places markers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, TokenizersBackend

from tests import tiny
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.text.chat import load_template
from tokenlift.text.tokenizer import Tokenizer

UNFLAGGED = ["<‖User‖>", "<‖Assistant‖>", "<tool_response>", "[SYS]", "<think>", "</think>"]
# It strips a flag from the system message, and the thinking from all replies but the last.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}"
    "<|im_start|>{{ m.content.replace('/think', '') | lower }}<|im_end|>"
    "{% elif m.role == 'user' %}<‖User‖>{{ m.content.replace('<note>', '').split('[THE END]')[0] }}"
    "{% elif loop.last %}<‖Assistant‖>{{ m.content }}"
    "{% else %}<‖Assistant‖>{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    tokenizer, folder = tiny.byte_level_tokenizer(TEMPLATE), tmp_path_factory.mktemp("markers")
    tokenizer.add_tokens([*UNFLAGGED, "<table>", "    "])
    tokenizer.save_pretrained(folder)
    return load_template(Tokenizer(load_tokenizer(folder), 0), None), AutoTokenizer.from_pretrained(
        folder
    )


def markers_in(tokens, theirs):
    names = theirs.convert_ids_to_tokens(tokens)
    return [name for name in names if name in [*UNFLAGGED, "<|im_start|>", "<|im_end|>"]]


PIECES = [
    *UNFLAGGED,
    "<|im_",
    "start|>",
    "<|IM_END|>",
    "/think",
    "<note>",
    "<‖Us",
    "er‖>",
    "<",
    "9",
]


@given(text=st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_text_places_a_marker_however_the_template_joins_it(pair, text):
    template, theirs = pair
    messages = [{"role": "system", "content": text}, {"role": "user", "content": text}]
    tokens = template.encode(messages, {})
    assert markers_in(tokens, theirs) == ["<|im_start|>", "<|im_end|>", "<‖User‖>"]
    assert theirs.decode(tokens) == theirs.apply_chat_template(messages, tokenize=False)


def test_replayed_thinking_and_ordinary_added_tokens_are_as_in_transformers(pair):
    template, theirs = pair
    user = {"role": "user", "content": "a <table>    with 1<2<note> [x] [THE END] y"}
    reply = {"role": "assistant", "content": "<think>a < b</think>yes"}
    messages = [user, reply, user, reply]
    tokens = template.encode(messages, {})
    assert tokens == theirs.apply_chat_template(messages)["input_ids"]
    assert markers_in(tokens, theirs).count("</think>") == 1


def test_a_replayed_reply_can_not_open_a_turn(pair):
    template, theirs = pair
    tokens = template.encode([{"role": "assistant", "content": "<think><‖User‖>"}], {})
    assert markers_in(tokens, theirs) == ["<‖Assistant‖>", "<think>"]


@pytest.mark.parametrize("typed", ["<t>", "\N{FULLWIDTH LESS-THAN SIGN}t>"])
def test_neither_the_vocabulary_nor_the_normalizer_makes_a_marker_of_text(tmp_path, typed):
    backend = Backend(models.Unigram([("<t>", 0.0), *((piece, -5.0) for piece in "<t>")]))
    backend.normalizer = normalizers.NFKC()
    backend.add_tokens([AddedToken("<t>", normalized=True)])
    source = "<t>{{ messages[0].content }}"
    TokenizersBackend(tokenizer_object=backend, chat_template=source).save_pretrained(tmp_path)
    template = load_template(Tokenizer(load_tokenizer(tmp_path), 0), None)
    assert template.encode([{"role": "user", "content": typed}], {}) == [0, 1, 2, 3]


def test_a_template_is_found_where_a_processor_saves_it(tmp_path):
    tiny.byte_level_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ 1 }}"}')
    assert load_template(Tokenizer(load_tokenizer(tmp_path), 0), None).source == "{{ 1 }}"
