"""Errors in OpenAI's shape."""

import json
import logging

from starlette.responses import Response

from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.telemetry.request_stats import Outcome, RequestStats

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str = "invalid_value"
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.retry_after_s = 1

    def enter_in(self, receipt: RequestStats) -> None:
        outcomes: dict[int, Outcome] = {401: "cancelled", 408: "cancelled", 429: "refused"}
        receipt.outcome = outcomes.get(self.status, "failed" if self.status >= 500 else "invalid")
        receipt.error_code = self.code

    def to_json(self) -> str:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})

    def to_response(self) -> Response:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        if self.status in (429, 503):
            headers["Retry-After"] = str(self.retry_after_s)
        return Response(self.to_json(), self.status, headers, "application/json")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Refused):
        refusal = ApiError(str(error), status=429, code="server_overloaded")
        refusal.retry_after_s = error.retry_after_s
        return refusal
    if isinstance(error, Unavailable):
        return ApiError(str(error), status=503, code="server_unavailable")
    log.error("A request failed", exc_info=error)
    return ApiError("The server failed; its log has the cause.", status=500, code="internal_error")
