"""An engine that is run directly, with requests of random tokens."""

import itertools
import random
from collections.abc import Generator, Iterable
from typing import Any

from tokenlift.engine.engine import Engine
from tokenlift.protocol.request import Progress, Request, Sampling

SAMPLED = {"temperature": 0.8, "top_p": 0.95}


class Driver:
    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self.engine = engine
        self._vocab_size = vocab_size
        self._dice = random.Random(0)
        self._numbers = itertools.count()

    def prompt(self, length: int) -> list[int]:
        return self._dice.choices(range(self._vocab_size), k=length)

    def request(self, prompt: list[int], max_tokens: int, **rules: Any) -> Request:
        number = next(self._numbers)
        return Request(str(number), prompt, Sampling(max_tokens, seed=number, **rules))

    def steps(self, requests: Iterable[Request]) -> Generator[list[Progress], None, None]:
        """Each step's progress. Closing this early cancels the requests."""
        names = []
        try:
            for request in requests:
                self.engine.add(request)
                names.append(request.id)
            while self.engine.has_work:
                progress = self.engine.step()
                if errors := [one.error for one in progress if one.finish == "error"]:
                    raise ArithmeticError(errors[0])
                yield progress
        finally:
            for name in names:
                self.engine.cancel(name)
            while self.engine.has_work:
                self.engine.step()

    def finish(self, requests: Iterable[Request]) -> list[Progress]:
        return list(itertools.chain.from_iterable(self.steps(requests)))
