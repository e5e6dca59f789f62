"""Someone else's Serve application, on a Ray that was there first. Takes its port."""

import signal
import sys

from ray import serve


@serve.deployment
def hello():
    return "hello"


if __name__ == "__main__":
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    serve.run(hello.bind(), name="neighbour")
    print("The neighbour is up", flush=True)
    signal.pause()
