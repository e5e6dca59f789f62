"""Why a request failed, in terms that any API can turn into its own error."""

import logging
from typing import Literal

from tokenlift.protocol.errors import Refused, Unavailable

log = logging.getLogger(__name__)

# The request log shows these names, so they are public.
ErrorKind = Literal[
    "invalid_value",
    "missing_required_parameter",
    "unsupported_parameter",
    "context_length_exceeded",
    "no_chat_template",
    "model_not_found",
    "server_overloaded",
    "server_unavailable",
    "generation_failed",
    "internal_error",
]


class RequestError(Exception):
    """The message is meant for the client. `field` names the part of the request at fault."""

    def __init__(
        self,
        message: str,
        field: str | None = None,
        kind: ErrorKind = "invalid_value",
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.field, self.kind, self.retry_after_s = field, kind, retry_after_s


def as_request_error(error: BaseException) -> RequestError:
    """An unexpected exception is logged with its traceback, and the client is not shown it."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, Refused):
        return RequestError(str(error), None, "server_overloaded", error.retry_after_s)
    if isinstance(error, Unavailable):
        return RequestError(str(error), kind="server_unavailable")
    log.error("A request failed", exc_info=error)
    return RequestError("The server failed; its log has the cause.", kind="internal_error")
