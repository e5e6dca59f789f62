"""Errors as HTTP sends them: a status, headers and a JSON body."""

import json

from starlette.responses import Response
from starlette.types import Scope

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
_ANTHROPIC_TYPE_OF_STATUS = {  # any other status is an invalid_request_error
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def openai_error(error: "ApiError") -> str:
    """OpenAI's error body. The routes that belong to no dialect use it too."""
    return json.dumps({"error": openai_error_fields(error)})


def openai_error_fields(error: "ApiError") -> dict[str, str | None]:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def anthropic_error(error: "ApiError") -> str:
    kind = _ANTHROPIC_TYPE_OF_STATUS.get(error.status, "invalid_request_error")
    fields: dict[str, object] = {"type": kind, "message": str(error)}
    if error.code == "context_length_exceeded":  # Claude Code then shortens its conversation
        fields["message"] = f"prompt is too long: {error}"
    if error.param == "thread":  # the SDK's tool runner then sends the whole conversation each time
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return json.dumps({"type": "error", "error": fields})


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

    def to_response(self, scope: Scope) -> Response:
        """The path decides the body's shape, since a middleware may refuse before any route."""
        is_anthropic = route_path(scope).startswith("/v1/messages")
        write_body = anthropic_error if is_anthropic else openai_error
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
