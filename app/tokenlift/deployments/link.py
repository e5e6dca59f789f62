"""A link: one TCP connection between two replicas, which carries batches of messages both ways.

A call through Ray costs a millisecond at each end, and a message on a link a few microseconds. A
link also needs nothing of Ray's once it is open, so it outlasts the controller and the head.
"""

import asyncio
import hmac
import logging
import os
import pickle
import secrets
import ssl
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenlift.deployments.calls import detach
from tokenlift.protocol.scheduling import HEARTBEAT_S

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("!I")
_KEY_BYTES = 32
_HANDSHAKE_TIMEOUT_S = 2.0
_READ_AHEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Address:
    """Where a replica listens. It is passed on only through Ray or a link, so its keys stay secret.

    Messages are pickled, so each end must show its key before the other reads anything from it.
    """

    host: str
    port: int
    caller_key: bytes = field(repr=False)
    listener_key: bytes = field(repr=False)


class Link:
    """Messages that are sent in one turn of the event loop leave together, at the end of that turn.

    Nothing waits for a timer, so an idle server adds no delay and a busy one sends large batches.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence_s: float
    ) -> None:
        """The link closes once the other end has been silent for `silence_s`."""
        self.ending = ""  # why it has closed
        self.silent_s = 0.0
        self.is_behind = False  # several batches have piled up, and are being passed on in a row
        self._max_silence_s = silence_s
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._outbox: list[object] = []
        self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)

    def send(self, message: object) -> None:
        """A message to a closed link is dropped."""
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        if self._outbox:
            batch, self._outbox = self._outbox, []
            self._write(batch)

    async def read(self, receive: Callable[[Any], object]) -> None:
        """Passes each message to `receive`, until the link closes."""
        buffer = bytearray()
        try:
            while data := await self._reader.read(_READ_AHEAD_BYTES):
                buffer += data
                batches = _pop_batches(buffer)
                self.silent_s, self.is_behind = 0.0, len(batches) > 1
                for batch in batches:
                    if self.ending:
                        return
                    for message in pickle.loads(batch):
                        receive(message)
        except OSError:
            pass
        except Exception:
            log.exception("A link closes after an error")
        finally:
            self.close("has hung up")

    def close(self, reason: str) -> None:
        """Nothing that the other end sends later is read."""
        if not self.ending:
            self.ending = reason
            self._heartbeat.cancel()
            self._writer.transport.abort()

    def _write(self, batch: list[object]) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
            self._writer.write(_LENGTH.pack(len(data)) + data)

    def _beat(self) -> None:
        """Silence is counted in beats, so that a stall of this process isn't blamed on the peer."""
        self.silent_s += HEARTBEAT_S
        if self.silent_s > max(self._max_silence_s, 2 * HEARTBEAT_S):
            self.close(f"has been silent for {self.silent_s:g} s")
        else:
            self._write([])
            self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)


def _pop_batches(buffer: bytearray) -> list[bytearray]:
    """Removes the whole batches from the buffer's start."""
    batches = []
    while len(buffer) >= _LENGTH.size:
        if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            break
        batches.append(buffer[_LENGTH.size : end])
        del buffer[:end]
    return batches


class Listener:
    """Accepts links. `serve` reads one until it closes."""

    address: Address

    def __init__(self, serve: Callable[[Link], Any], silence_s: float) -> None:
        self._serve, self._silence_s = serve, silence_s
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, host: str) -> None:
        self._server = await asyncio.start_server(
            self._accept, host, 0, limit=_READ_AHEAD_BYTES, ssl=_tls(ssl.Purpose.CLIENT_AUTH)
        )
        keys = secrets.token_bytes(_KEY_BYTES), secrets.token_bytes(_KEY_BYTES)
        self.address = Address(host, self._server.sockets[0].getsockname()[1], *keys)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.add(task := detach(self._admit(reader, writer)))
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                await _expect_key(reader, self.address.caller_key)
        except OSError:  # a timeout is one too
            writer.transport.abort()
            return
        writer.write(self.address.listener_key)
        await self._serve(Link(reader, writer, self._silence_s))


async def connect(address: Address, silence_s: float) -> Link:
    """Raises OSError if nothing answers there, or something else than the replica does."""
    tls = _tls(ssl.Purpose.SERVER_AUTH)
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(
            address.host, address.port, limit=_READ_AHEAD_BYTES, ssl=tls
        )
        try:
            writer.write(address.caller_key)
            await _expect_key(reader, address.listener_key)
        except BaseException:
            writer.transport.abort()
            raise
    return Link(reader, writer, silence_s)


async def _expect_key(reader: asyncio.StreamReader, key: bytes) -> None:
    try:
        given = await reader.readexactly(len(key))
    except EOFError:
        given = b""
    if not hmac.compare_digest(given, key):
        raise ConnectionRefusedError("The other end of a link did not show its key.")


def _tls(purpose: ssl.Purpose) -> ssl.SSLContext | None:
    """Where Ray encrypts its own traffic, links are encrypted with the same certificates."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.create_default_context(purpose, cafile=os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 sets it, and gRPC doesn't
    return context
