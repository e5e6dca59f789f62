"""The automaton and its masks, against a plain search of the whole text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.banned import has_phrase
from tokenlift.config.settings import parse_settings
from tokenlift.config.text_files import operators_ban
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Ban
from tokenlift.text.phrases import Holdback, compile_ban
from tokenlift_kernels._native import Cursor, Masker, TokenTree

LETTERS = ["a", "b", "A", "n", "s", "ß", "é", "É", "Σ", "ς", "🙂", " ", "\n", "\u2003", ".", '"']
PIECES = [letter.encode() for letter in LETTERS]
PIECES += [b"\\", b"\\n", b"\\u", b"00", b"61", b"\\u0041", b"c9", b"\\ud83d", b"\\uDE42", b'\\"']
PIECES += [b"\xc3", b"\xa9", b"\xf0\x9f", b"\x99\x82", b"\xe0\x81\xa1", b"\xff"]

texts = st.lists(st.sampled_from(PIECES), max_size=5).map(b"".join)
phrase_lists = st.lists(
    st.text(LETTERS, min_size=1, max_size=4).filter(str.strip), min_size=1, max_size=5
)


def cursor_of(phrases, whole_words=False, prompt=b""):
    return Cursor(compile_ban(Ban(tuple(phrases), whole_words)), prompt)


def allowed(phrases, cursor, tokens):
    mask = Masker(phrases, TokenTree(tokens)).mask(cursor)
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: len(tokens)].tolist()


@settings(max_examples=1500)
@given(phrase_lists, texts, st.lists(texts, max_size=30))
def test_a_token_is_masked_just_when_it_completes_a_phrase(phrases, so_far, tokens):
    compiled = compile_ban(Ban(tuple(phrases)))
    cursor = Cursor(compiled, b"").after(so_far)
    assert (cursor is None) == has_phrase(so_far, phrases)
    if cursor:
        tokens = [*PIECES, *tokens]
        expected = [not has_phrase(so_far + token, phrases) for token in tokens]
        assert allowed(compiled, cursor, tokens) == expected


@settings(max_examples=1000)
@given(phrase_lists, st.booleans(), texts, texts, st.lists(texts, max_size=30))
def test_a_mask_agrees_with_reading_each_token(phrases, whole_words, prompt, so_far, tokens):
    compiled, tokens = compile_ban(Ban(tuple(phrases), whole_words)), [*PIECES, *tokens]
    if cursor := Cursor(compiled, prompt).after(so_far):
        assert allowed(compiled, cursor, tokens) == [bool(cursor.after(one)) for one in tokens]


@settings(max_examples=1500)
@given(phrase_lists, st.lists(texts, max_size=6))
def test_whole_words_never_reach_the_client_and_nothing_else_is_lost(phrases, tokens):
    compiled = compile_ban(Ban(tuple(phrases), whole_words=True))
    cursor = Cursor(compiled, b"")
    holdback, written, sent = Holdback(compiled, cursor), "", ""
    for text in (token.decode(errors="replace") for token in tokens):
        if after := cursor.after(text.encode()):
            cursor, written, sent = after, written + text, sent + holdback.push(text, False)
        else:
            assert has_phrase(written + text, phrases, True) or "\\" in written + text
    sent += holdback.push("", True)
    assert not has_phrase(sent, phrases, whole_words=True) and written.startswith(sent)
    assert holdback.has_dropped == (sent != written) == has_phrase(written, phrases, True)


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("straße", "STRASSE"),
        ("ΟΔΟΣ", "οδος"),
        ("idiot", "\u0130D\u0131OT"),
        ("a  b", "a\t\u00a0\r\nb"),
        ("a b", r"\u0061\n\tB"),
        ("🙂", r"\uD83D\ude42"),
        ("a/b", r"a\/b"),
        ("bad", r"\\\u0062ad"),
        (r"a\nb", r"A\Nb"),
    ],
)
def test_other_spellings_are_caught(phrase, text):
    assert cursor_of([phrase]).after(text.encode()) is None


@pytest.mark.parametrize(
    ("text", "is_caught"),
    [("class ", False), ("assess ", False), ("assé ", False), ("_ass_", True), ("你ass好", True)],
)
def test_what_ends_a_word(text, is_caught):
    assert (cursor_of(["ass"], True).after(text.encode()) is None) == is_caught


def test_a_phrase_in_a_script_without_spaces_is_a_whole_word_anywhere():
    assert cursor_of(["笨蛋"], True).after("你是笨蛋吗".encode()) is None


def test_the_prompt_can_begin_a_phrase_but_not_hide_one():
    assert cursor_of(["bad dog"], prompt=b"a BAD \n").after(b" dog") is None
    assert cursor_of(["ass"], True, prompt=b"cl").after(b"ass ") is None
    assert cursor_of(["bad"], prompt=b"\\").after(rb"\u0062ad") is None


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_phrase_that_the_prompt_has_in_whole_bars_nothing(whole_words):
    assert cursor_of(["bad"], whole_words, prompt=b"that is bad").after(b". So")


def test_only_the_match_is_dropped():
    compiled = compile_ban(Ban(("very good", "bad"), True))
    holdback = Holdback(compiled, Cursor(compiled, b""))
    pieces = [holdback.push(text, False) for text in ("it is", " very", " ba", "d")]
    assert [*pieces, holdback.push("", True)] == ["it is", " ", "", "", "very "]


def test_a_match_around_much_whitespace_is_dropped():
    compiled = compile_ban(Ban(("a b",), True))
    assert Holdback(compiled, Cursor(compiled, b"")).push(f"a a{' ' * 10**6}b", True) == "a "


def ban_from(value):
    return operators_ban(parse_settings({"safety": {"banned_phrases": value}}).safety)


def test_a_file_has_a_phrase_on_each_line(tmp_path):
    (file := tmp_path / "bans.txt").write_bytes("\ufeffone two\r\n\r\n # é\rlast".encode())
    assert ban_from(str(file)).phrases == ("one two", " # é", "last")
    assert ban_from(None) is ban_from([]) is None


@pytest.mark.parametrize("data", [None, b"caf\xe9", "bad".encode("utf-16-le")])
def test_a_file_that_would_ban_nothing_stops_the_start(tmp_path, data):
    if data:
        (tmp_path / "bans.txt").write_bytes(data)
    with pytest.raises(SetupError, match=r"safety\.banned_phrases"):
        ban_from(str(tmp_path / "bans.txt"))


@pytest.mark.parametrize("value", [["ok", " "], ["ok", False], [12], {"a": 1}, 3])
def test_a_list_takes_only_text(value):
    with pytest.raises(SetupError, match=r"safety\.banned_phrases"):
        ban_from(value)
