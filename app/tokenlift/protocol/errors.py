"""The errors that users and clients are shown without a traceback."""


class SetupError(Exception):
    """The server can't start as configured. The message says what to change."""


class Refused(Exception):
    """The Scheduler has no room for a request. The message is meant for the client."""

    def __init__(self, message: str, retry_after_s: int = 1, is_for_backlog: bool = False) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.is_for_backlog = is_for_backlog  # so the tenant's next request would fare no better


class Unavailable(Exception):
    """No Decoder could run a request to its end. The message is meant for the client."""
