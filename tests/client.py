"""A small HTTP client that hides nothing: no retries, and raw frames."""

import contextlib
import http.client
import json
import socket
import threading
import time
from dataclasses import dataclass


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_refuse_constant)


def eventually(condition, timeout_s=30, pause_s=0.01):
    """Waits for a state to come about. The timeout only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_s)


@dataclass
class Answer:
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def chunks(self):
        *frames, done, end = self.text.split("\n\n")
        assert (self.status, done, end) == (200, "data: [DONE]", "")
        return [strict_json(f.removeprefix("data: ")) for f in frames if f != ": ping"]


def text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else (choice.get("delta") or choice["message"])["content"]
    )


def joined(chunks):
    """The text and the finish reason of each choice of a stream."""
    texts, finishes = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        assert choice["index"] not in finishes, "a chunk after the finish reason"
        texts[choice["index"]] = texts.get(choice["index"], "") + text_of(choice)
        if choice["finish_reason"]:
            finishes[choice["index"]] = choice["finish_reason"]
    return [(texts[index], finishes[index]) for index in range(len(texts))]


def whole(reply):
    return [(text_of(choice), choice["finish_reason"]) for choice in reply["choices"]]


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, method=None, headers=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def read(self, connection):
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def call(self, path, body=None, **options):
        return self.read(self.send(path, body, **options))

    def complete(self, prompt="the quick", **body):
        return self.call("/v1/completions", {"prompt": prompt, **body})

    def chat(self, content="hello", **body):
        messages = [{"role": "user", "content": content}]
        return self.call("/v1/chat/completions", {"messages": messages, "max_tokens": 12, **body})


class Stream:
    """A streamed completion, read in the background."""

    def __init__(self, client, body, key=None):
        self.status, self.chunks, self.times, self.is_done = None, [], [], False
        headers = {"x-api-key": key} if key else {}
        self._connection = client.send("/v1/completions", {**body, "stream": True}, headers=headers)
        self._socket = self._connection.sock
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def has_ended(self):
        return not self._reader.is_alive()

    def result(self):
        self._reader.join()
        assert self.is_done and "error" not in self.chunks[-1], (self.status, self.chunks[-1:])
        return joined(self.chunks)

    def error(self):
        self._reader.join()
        return self.chunks[-1]["error"]

    def leave(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()

    def _read(self):
        with (
            contextlib.closing(self._connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            response = self._connection.getresponse()
            self.status, self.headers = response.status, response.headers
            for line in response:
                if line.startswith((b"data: {", b"{")) and line.rstrip().endswith(b"}"):
                    self.times.append(time.monotonic())
                    self.chunks.append(strict_json(line.removeprefix(b"data: ")))
                self.is_done |= line == b"data: [DONE]\n"
