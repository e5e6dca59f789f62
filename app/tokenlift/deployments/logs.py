"""Where Tokenlift's own log lines go."""

import logging
import sys
from logging.handlers import MemoryHandler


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


def log_as_replica() -> None:
    """Write to the terminal, and to the replica's log in Ray's dashboard."""
    # Python reports a failed log write on stderr, and in its throughput mode Serve sends stderr to
    # that same log. On a full disk, each report would cause the next, inside whichever request
    # happened to log.
    logging.raiseExceptions = False
    log_to_terminal()
    logging.getLogger("tokenlift").addHandler(_REPLICA_LOG)


class _ReplicaLog(logging.Handler):
    """Writes past the buffer of a thousand records that Serve has in its throughput mode."""

    def emit(self, record: logging.LogRecord) -> None:
        # Imported here, because a shard's process uses this module and has no need of Ray Serve.
        from tokenlift.deployments.ray_internals import replica_log_handlers

        for handler in replica_log_handlers():
            if isinstance(handler, MemoryHandler) and handler.target:
                handler.target.handle(record)


_REPLICA_LOG = _ReplicaLog()
