"""Beam search, by transformers' rules. A beam is a sequence that pauses after each step."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenlift.engine.batcher import Batcher
from tokenlift.engine.sequence import Constraint
from tokenlift.protocol.request import Finish, Progress, Request


@dataclass
class _Beam:
    id: str
    tokens: tuple[int, ...]
    logprob: float
    constraints: list[Constraint]
    choices: list[tuple[int, float]] | None = None  # once its step has run


class _Candidate(NamedTuple):
    logprob: float
    beam: _Beam
    token: int


class _Search:
    def __init__(self, request: Request) -> None:
        assert request.search
        self.request = request
        self.beams: list[_Beam] = []
        self.started_at = math.inf
        self._width, self._length_penalty = request.search
        self._ended: list[tuple[float, Progress]] = []  # the best first

    def choose(self) -> list[_Candidate]:
        """The candidates that go on: none, once no beam scores better than the ended ones."""
        candidates = [
            _Candidate(beam.logprob + logprob, beam, token)
            for beam in self.beams
            for token, logprob in beam.choices or ()
            if logprob > -math.inf
        ]
        sampling, length = self.request.sampling, len(self.beams[0].tokens) + 1
        scale, going_on = length**-self._length_penalty, []
        for rank, one in enumerate(sorted(candidates, key=lambda c: -c.logprob)):
            finish: Finish = "stop" if one.token in sampling.stop_tokens else "length"
            if finish == "length" and length < sampling.max_tokens:
                going_on.append(one)
            elif rank < self._width:
                ending = Progress(self.request.id, (*one.beam.tokens, one.token), finish)
                self._ended.append((one.logprob * scale, ending))
        self._ended = sorted(self._ended, key=lambda ended: -ended[0])[: self._width]
        to_beat = self._ended[-1][0] if len(self._ended) == self._width else -math.inf
        return going_on[: self._width] if going_on and going_on[0].logprob * scale > to_beat else []

    def result(self) -> Progress:
        """If bans have left too few, the beams that they stopped make up the number."""
        name = self.request.id
        stopped = [Progress(name, beam.tokens, "content_filter") for beam in self.beams]
        nothing = [Progress(name, (), "content_filter")] * self._width
        endings = [*(ending for _, ending in self._ended), *stopped, *nothing]
        return Progress(name, (), "stop", beams=endings[: self._width])


class BeamSearches:
    def __init__(self, batcher: Batcher, copy_page: Callable[[int, int, int], None]) -> None:
        self._batcher = batcher
        self._copy_page = copy_page
        self._searches: dict[str, _Search] = {}
        self._of_beam: dict[str, tuple[_Search, _Beam]] = {}
        self._numbers = itertools.count()

    def add(self, request: Request, constraints: list[Constraint], now: float) -> None:
        search = self._searches[request.id] = _Search(request)
        beam = self._new_beam(search, (), 0.0, constraints)
        self._batcher.add(replace(request, id=beam.id), now, constraints)

    def cancel(self, request_id: str) -> None:
        if search := self._searches.pop(request_id, None):
            for beam in search.beams:
                self._drop(beam)

    def merge_outputs(self, all_progress: list[Progress], now: float) -> list[Progress]:
        """Takes the beams' progress out, and adds that of the searches that have ended."""
        if not self._searches:
            return all_progress
        owners = [self._of_beam.get(progress.request_id) for progress in all_progress]
        others = []
        for progress, owner in zip(all_progress, owners, strict=True):
            if owner is None:
                others.append(progress)
            elif owner[0].request.id in self._searches and (
                end := self._take(progress, *owner, now)
            ):
                self.cancel(end.request_id)
                others.append(end)
        return others

    def _take(
        self, progress: Progress, search: _Search, beam: _Beam, now: float
    ) -> Progress | None:
        if progress.finish in ("error", "requeued"):
            return progress._replace(request_id=search.request.id)
        search.started_at = min(search.started_at, now - progress.prefill_s)
        beam.choices = progress.logprobs[0].top if progress.logprobs else []
        if any(other.choices is None for other in search.beams):
            return None
        if not (candidates := search.choose()):
            return search.result()._replace(prefill_s=now - search.started_at)
        self._branch(search, candidates, now)
        return None

    def _branch(self, search: _Search, candidates: list[_Candidate], now: float) -> None:
        """A beam's best child continues it. The others fork it, into the rows of dropped beams."""
        heirs = {one.beam.id: one for one in reversed(candidates)}
        for beam in search.beams:
            if beam.id not in heirs:
                self._drop(beam)
        search.beams = []
        for one in sorted(candidates, key=lambda c: c is heirs[c.beam.id]):
            logprob, parent, token = one
            constraints = [copy.copy(constraint) for constraint in parent.constraints]
            for constraint in constraints:
                constraint.advance(token)
            name = parent.id if one is heirs[parent.id] else None
            beam = self._new_beam(search, (*parent.tokens, token), logprob, constraints, name)
            request = replace(search.request, id=beam.id, output=beam.tokens)
            for copied in self._batcher.continue_beam(parent.id, request, now, constraints):
                self._copy_page(*copied)

    def _new_beam(
        self,
        search: _Search,
        tokens: tuple[int, ...],
        logprob: float,
        constraints: list[Constraint],
        name: str | None = None,
    ) -> _Beam:
        name = name or f"{search.request.id}/{next(self._numbers)}"
        search.beams.append(beam := _Beam(name, tokens, logprob, constraints))
        self._of_beam[name] = search, beam
        return beam

    def _drop(self, beam: _Beam) -> None:
        del self._of_beam[beam.id]
        self._batcher.cancel(beam.id)
