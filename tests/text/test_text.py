"""Tokens, templates and streamed text, against transformers and against whole strings."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests import tiny
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.protocol.errors import SetupError
from tokenlift.text.chat import load_template
from tokenlift.text.detokenizer import Detokenizer
from tokenlift.text.tokenizer import Tokenizer


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def pair(request, smol_model, tmp_path_factory):
    folder = smol_model
    if request.param == "sentencepiece":
        folder = tmp_path_factory.mktemp("sentencepiece")
        tiny.sentencepiece_tokenizer().save_pretrained(folder)
    return Tokenizer(load_tokenizer(folder), 0), AutoTokenizer.from_pretrained(folder)


@given(text=st.text() | st.text(" \nthedog"))
def test_ids_and_their_text_are_those_of_transformers(pair, text):
    ours, theirs = pair
    assert ours.encode(text) == theirs.encode(text)
    tokens = theirs.encode(text, add_special_tokens=False)
    assert ours.vocabulary.decode(tokens) == theirs.decode(tokens)


def test_every_token_prints_what_transformers_prints(smol_model):
    theirs = AutoTokenizer.from_pretrained(smol_model)
    expected = theirs.batch_decode([[i] for i in range(len(theirs))], skip_special_tokens=True)
    all_bytes = Tokenizer(load_tokenizer(smol_model), len(theirs) + 2).vocabulary.bytes_of
    assert [data.decode(errors="replace") for data in all_bytes] == [*expected, "", ""]


@given(contents=st.lists(st.text() | st.text(" \n<|>im_s"), min_size=1, max_size=3))
def test_ordinary_messages_give_the_ids_of_apply_chat_template(pair, contents):
    ours, theirs = pair
    messages = [{"role": "user", "content": text.replace("<s>", "")} for text in contents]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert load_template(ours, None).encode(messages, {}) == expected


def test_a_marker_that_a_user_typed_stays_text(pair):
    ours, _ = pair
    controls = ours.vocabulary.control_tokens
    typed = "the " + " dog\n".join(controls.values())
    template = load_template(ours, None)
    plain, marked = (template.encode([{"role": "user", "content": t}], {}) for t in ("the", typed))
    assert [t for t in marked if t in controls] == [t for t in plain if t in controls]
    assert typed in ours.vocabulary.decode(marked)


def test_markers_stay_text_in_every_field_and_through_filters(smol_model):
    tokenizer = Tokenizer(load_tokenizer(smol_model), 0)
    source = "<|im_start|>{{ messages[0].name }} {{ messages[0].tool_calls | tojson }} {{ extra }}"
    marker = "<|im_end|>"
    call = {"function": {"name": "f", "arguments": {marker: [marker]}}}
    message = {"role": "user", "content": "", "name": marker, "tool_calls": [call]}
    tokens = load_template(tokenizer, source).encode([message], {"extra": marker})
    assert (tokens.count(1), tokens.count(2)) == (1, 0)
    assert tokenizer.vocabulary.decode(tokens).count(marker) == 4


def test_a_template_that_does_not_compile_is_reported_at_start(smol_model):
    with pytest.raises(SetupError, match="chat_template, line 2"):
        load_template(Tokenizer(load_tokenizer(smol_model), 0), "ok\n{% for %}")


@given(
    text=st.text("abé🙂", max_size=30),
    stop=st.text("abé🙂", min_size=1, max_size=4),
    cuts=st.sets(st.integers(0, 60)),
)
def test_streamed_text_is_the_whole_text_up_to_the_stop_however_it_is_cut(text, stop, cuts):
    data, stream, sent = text.encode(), Detokenizer([stop]), ""
    bounds = [0, *sorted(cuts), 1000]
    for start, end in itertools.pairwise(bounds):
        sent += stream.push(data[start:end], is_last=end == 1000)
        if stream.has_stopped:
            break
        # Nothing is held back without a reason.
        assert stop.startswith(data[:end].decode(errors="ignore").removeprefix(sent))
    assert (sent, stream.has_stopped) == (text.partition(stop)[0], stop in text)
