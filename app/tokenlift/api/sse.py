"""The frames of server-sent events."""

HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def data_frame(data: str) -> str:
    return f"data: {data}\n\n"


def event_frame(name: str, data: str) -> str:
    return f"event: {name}\ndata: {data}\n\n"


def comment_frame(text: str) -> str:
    return f": {text}\n\n"
