import pytest

from tests.client import Stream, eventually
from tests.generate import generate, request
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.text.detokenizer import Detokenizer
from tokenlift.text.tokenizer import Tokenizer

PACED = "tests.cluster.paced:build"


class Witnesses:
    """Seeded streams that are under way, and that must end as they would have undisturbed."""

    def __init__(self, server, undisturbed, count=16, length=250, key=None):
        self._expected = [undisturbed([7, 9 + seed], seed, length) for seed in range(count)]
        ask = {"max_tokens": length, "ignore_eos": True}
        self.streams = [
            Stream(server, {**ask, "prompt": [7, 9 + seed], "seed": seed}, key)
            for seed in range(count)
        ]
        self._length = length

    def under_way(self):
        eventually(lambda: all(len(stream.chunks) > 10 for stream in self.streams), 120)
        assert not any(stream.has_ended for stream in self.streams)
        return self

    def check(self):
        assert [stream.result() for stream in self.streams] == self._expected
        assert {len(stream.chunks) for stream in self.streams} == {self._length}


@pytest.fixture(scope="session")
def undisturbed(make_engine, tiny_model):
    """The reply of an engine in this process."""
    engine, vocabulary = make_engine(), Tokenizer(load_tokenizer(tiny_model), 317).vocabulary

    def reply(prompt, seed, length):
        one = request(0, prompt, length, seed=seed, temperature=1.0)
        (result,) = generate(engine, [one])
        data = b"".join(vocabulary.bytes_of[token] for token in result.tokens)
        return [(Detokenizer().push(data, is_last=True), "length")]

    return reply
