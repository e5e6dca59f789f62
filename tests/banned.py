"""What a ban means, said with Python's own decoders and regexes."""

import json
import re

_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|(\\u[0-9a-fA-F]{0,3}|\\)')


def _unescaped(text):
    return _ESCAPE.sub(lambda m: "\ufffd" if m[1] else json.loads(f'"{m[0]}"'), text)


def _folded(text):
    return re.sub(r"\s+", " ", text.casefold())


def has_phrase(text, phrases, whole_words=False):
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    for phrase in phrases:
        pattern = re.escape(folded := _folded(phrase).strip())
        if whole_words and folded[0].isalnum():
            pattern = rf"(?<![^\W_]){pattern}"
        if whole_words and folded[-1].isalnum():
            pattern = rf"{pattern}(?![^\W_])"
        if any(re.search(pattern, _folded(one)) for one in (text, _unescaped(text))):
            return True
    return False
