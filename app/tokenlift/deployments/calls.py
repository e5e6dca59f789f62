"""Calls through Ray Serve, with the cancellation and the errors of a local call."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

_T = TypeVar("_T")


def detach(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Run outside the current request's context.

    Serve gives all calls under one request one routing key, so that concurrent ones can hang, and
    it cancels them with that request.
    """
    return asyncio.create_task(work, context=contextvars.Context())


async def call(method: DeploymentHandle[Any], *args: object) -> Any:
    """Raises what the callee raised. Serve tries to cancel the remote call along with this one."""
    response: Any = method.remote(*args)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except RayTaskError as error:
        raise error.cause from None
