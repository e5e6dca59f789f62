"""Downloads, against a hub of the test's own."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

HELD, ANNOUNCED = "a" * 40, "b" * 40
NEEDED = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
FILES = [*NEEDED, "pytorch_model.bin"]
DOWNLOAD = """
from tokenlift.models.files import find_model
files = find_model("some/model", None)
print(files.commit, files.weights()[0].parent)
"""


class LaggingMirror(BaseHTTPRequestHandler):
    """Its description of the model names a newer commit than the one whose files it holds."""

    def do_GET(self):
        path, body = self.path.partition("?")[0], None
        if path.startswith("/api/models/some/model/revision/"):
            body = json.dumps({"id": "some/model", "sha": ANNOUNCED})
        for revision in ("main", HELD):
            if path == f"/api/models/some/model/tree/{revision}":
                entry = {"type": "file", "size": 1, "oid": "0"}
                body = json.dumps([{**entry, "path": name} for name in FILES])
            elif (name := path.removeprefix(f"/some/model/resolve/{revision}/")) in FILES:
                body = name
        content = (body or "").encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_mirror_that_lags_behind_the_hub_gives_the_commit_that_it_holds(mirror, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": mirror, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", DOWNLOAD], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    commit, folder = done.stdout.strip().split(maxsplit=1)
    assert commit == HELD
    fetched = {file.name: file.read_text() for file in Path(folder).iterdir()}
    assert fetched == {name: name for name in NEEDED}
