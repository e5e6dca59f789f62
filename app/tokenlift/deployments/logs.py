"""Where Tokenlift's own log lines go."""

import logging
import sys


def log_to_terminal() -> None:
    """Write to the process's real stderr, which Ray forwards to the terminal of `serve run`.

    In its throughput mode, Serve points `sys.stderr` and its own logger at files.
    """
    logger = logging.getLogger("tokenlift")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)
        handler.setFormatter(logging.Formatter("%(levelname)s tokenlift: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
