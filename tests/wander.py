"""A model that writes at random whatever a grammar allows."""

import numpy as np

_ENDING = b"\"'}])<,"


def wander(grammar, vocabulary, rng, limit=1500):
    """The text, or None if it hasn't ended in time. The longer it gets, the keener it is to end."""
    data, pieces = b"", vocabulary.bytes_of
    is_ending = np.array([bool(one) and one[0] in _ENDING for one in pieces])
    weights = np.array([(1.0 if one.isascii() else 0.1) * bool(one) for one in pieces])
    for _ in range(limit):
        mask = np.unpackbits(np.frombuffer(next(grammar.masks([])), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[: len(pieces)] * weights)
        if grammar.is_satisfied:
            return data.decode()
        assert len(allowed), f"the grammar has a dead end after {data}"
        keenness = np.where(is_ending[allowed], 4 + len(data) / 30, 1)
        (token,) = rng.choices(allowed.tolist(), (weights[allowed] * keenness).tolist())
        # A closing tag of many tokens would never come by chance.
        closings = (b"</value>", b"</arg>", b"\n</parameter>") if pieces[token] == b"<" else ()
        spelled = [[pieces.index(bytes([byte])) for byte in one] for one in closings]
        whole = [one for one in spelled if grammar.num_allowed(one) == len(one)]
        is_free = len(allowed) > 20
        for one in rng.choice(whole) if whole and is_free else [token]:
            grammar.advance(one)
            data += pieces[one]
    return None
