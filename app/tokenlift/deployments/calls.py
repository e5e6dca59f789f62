"""Calls between deployments, with the cancellation and the errors of a local call."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

_T = TypeVar("_T")


class WrongDecoder(Exception):
    """The Decoder that a call named is gone, or its caller hasn't heard of it yet."""


def detach(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Run outside the current request's context.

    Serve gives all calls under one request one routing key, so that concurrent ones can hang, and
    it cancels them with that request.
    """
    return asyncio.create_task(work, context=contextvars.Context())


async def call(method: DeploymentHandle[Any], *args: object, **kwargs: object) -> Any:
    """Raises what the callee raised. Serve tries to cancel the remote call along with this one."""
    response: Any = method.remote(*args, **kwargs)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except RayTaskError as error:
        raise error.cause from None


async def listen(
    decoder: DeploymentHandle[Any], decoder_id: str, method: str, *args: object
) -> AsyncIterator[Any]:
    """The messages of one Decoder's streaming method."""
    streaming = decoder.options(method_name=method, stream=True, response_serialization="pickle")
    messages: Any = streaming.remote(*args, decoder_id=decoder_id)
    try:
        async for message in messages:
            yield message
    except RayTaskError as error:
        raise error.cause from None
    finally:
        messages.cancel()
