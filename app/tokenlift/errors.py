"""The error that users are shown without a traceback."""


class SetupError(Exception):
    """The server can't start as configured. The message says what to change."""
