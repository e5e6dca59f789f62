"""A model that writes what it is told to, as long as the engine's constraints allow it."""

import contextlib
from dataclasses import replace
from unittest import mock

from tokenlift.protocol.request import Progress

STOP = 2


@contextlib.contextmanager
def writing(server, text, finish="stop"):
    """The list that it yields gets the first token that was masked, if any."""
    tokens = server.call("/tokenize", {"prompt": text, "add_special_tokens": False}).json["tokens"]
    tokens += [STOP] * (finish == "stop")
    masked = []

    async def run(request, admitted, take):
        request = admitted(False)
        server.decoders.requests.append(replace(request, prompt=list(request.prompt)))
        constraints = server.decoders.engine.prepare(request)
        for count, token in enumerate(tokens, 1):
            # Where there is no choice of text, a mask allows just one of its spellings.
            is_stop = token == STOP
            if not all(
                _allows(c, token) if is_stop else c.num_allowed([token]) or _allows(c, token)
                for c in constraints
            ):
                masked.append(token)
                take(Progress(request.id, (), "content_filter"))
                return
            for constraint in () if is_stop else constraints:
                constraint.advance(token)
            ending = finish if count == len(tokens) else None
            if any(constraint.is_complete for constraint in constraints):
                ending = "complete"
            if take(Progress(request.id, [token], ending)):
                return

    with mock.patch.object(server.decoders, "run", run):
        yield masked


def failing(server):
    """The request's own step fails after its first token."""

    async def run(request, admitted, take):
        admitted(False)
        take(Progress(request.id, [40]))
        take(Progress(request.id, (), "error", error="it broke"))

    return mock.patch.object(server.decoders, "run", run)


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def _allows(constraint, token):
    return next(constraint.masks([]))[token // 8] >> token % 8 & 1
