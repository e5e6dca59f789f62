"""Errors as HTTP sends them: a status, headers and a JSON body."""

import json
from collections.abc import Callable

from starlette.responses import Response

from tokenlift.frontend.errors import ErrorKind, as_request_error
from tokenlift.telemetry.request_stats import Outcome, RequestStats

_STATUS_OF_KIND: dict[ErrorKind, int] = {  # any other kind is a 400
    "model_not_found": 404,
    "server_overloaded": 429,
    "generation_failed": 500,
    "internal_error": 500,
    "server_unavailable": 503,
}
_OUTCOME_OF_STATUS: dict[int, Outcome] = {401: "cancelled", 408: "cancelled", 429: "refused"}


def openai_error(error: "ApiError") -> str:
    """OpenAI's error body. The routes that belong to no dialect use it too."""
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return json.dumps({"error": fields})


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str = "invalid_value",
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.retry_after_s = param, status, code, retry_after_s

    def record_in(self, stats: RequestStats) -> None:
        otherwise: Outcome = "failed" if self.status >= 500 else "invalid"
        stats.outcome = _OUTCOME_OF_STATUS.get(self.status, otherwise)
        stats.error_code = self.code

    def to_response(self, write_body: Callable[["ApiError"], str] = openai_error) -> Response:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        if self.status in (429, 503):
            headers["Retry-After"] = str(self.retry_after_s)
        return Response(write_body(self), self.status, headers, "application/json")


def as_api_error(cause: BaseException) -> ApiError:
    error = cause if isinstance(cause, ApiError) else as_request_error(cause)
    # A traceback is often part of a cycle, and would keep a large body until that is collected.
    cause.__traceback__ = cause.__context__ = None
    if isinstance(error, ApiError):
        return error
    status = _STATUS_OF_KIND.get(error.kind, 400)
    return ApiError(str(error), error.field, status, error.kind, error.retry_after_s)
