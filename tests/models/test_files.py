"""Downloads, against a hub of the test's own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

HELD, ANNOUNCED = "a" * 40, "b" * 40
TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"
DESCRIPTION = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
DESCRIPTION += ["chat_template.jinja", "tekken.json", TOOLS_TEMPLATE]
NEEDED = [*DESCRIPTION, "model.safetensors"]
FILES = [*NEEDED, "pytorch_model.bin", "onnx/config.json"]
FIND = """
import sys
from tokenlift.models.checkpoint.files import find_model
files = find_model("some/model", None)
print(files.weights()[0].parent if sys.argv[1] == "True" else files.folder())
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


@pytest.fixture
def find(mirror, tmp_path):
    """Each time in a new process, with the same cache."""

    def find(is_online=True, with_weights=True):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": mirror, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        env["HF_HUB_OFFLINE"] = str(int(not is_online))
        command = [sys.executable, "-c", FIND, str(with_weights)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.stderr if done.returncode else Path(done.stdout.strip())

    return find


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def test_a_mirror_that_lags_behind_the_hub_gives_the_commit_that_it_holds(find):
    folder = find()
    assert folder.name == HELD and contents(folder) == {name: name for name in NEEDED}


@pytest.mark.parametrize("lost", ["generation_config.json", "chat_template.jinja", TOOLS_TEMPLATE])
def test_a_snapshot_that_lacks_a_file_is_completed_or_refused(find, lost):
    ((folder := find()) / lost).resolve().unlink()
    (folder / lost).unlink()
    assert "not cached whole" in find(is_online=False)
    assert find() == folder and sorted(contents(folder)) == sorted(NEEDED)


def test_a_node_that_holds_no_weights_starts_again_without_the_hub(find):
    folder = find(with_weights=False)
    assert find(is_online=False, with_weights=False) == folder
    assert sorted(contents(folder)) == sorted(DESCRIPTION)


@pytest.mark.parametrize("lost", ["generation_config.json", "chat_template.jinja"])
def test_a_snapshot_that_another_program_cached_opens_offline_if_it_is_whole(find, lost):
    shutil.rmtree((folder := find()).parents[1] / "tokenlift")
    assert find(is_online=False) == folder
    (folder / lost).unlink()
    assert "not cached whole" in find(is_online=False)
