"""`REPO:TYPE`, against a stand-in for the hub."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models import gguf_writer
from tokenlift.models.checkpoint import hub
from tokenlift.models.checkpoint.gguf_files.files import find_gguf
from tokenlift.protocol.errors import SetupError

COMMIT = "a" * 40
FIND = """
import sys
from tokenlift.models.checkpoint.gguf_files.files import find_gguf
files = find_gguf("some/model:q4_k_m", None)
print(len(files.header().tensors), files.commit)
if sys.argv[1] == "True":
    files.download()
"""
NAMES = [
    *(
        f"m-{kind}.gguf"
        for kind in ("Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL", "F16")
    ),
    *("mmproj-F16.gguf", "m.bf16.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "README.md"),
    *(f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
]


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setattr(hub, "list_files", lambda *_: NAMES)
    monkeypatch.setattr(hub, "commit_of", lambda *_: COMMIT)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("BF16", ["m.bf16.gguf"]),
        ("b-Q6_K.gguf", ["b-Q6_K.gguf"]),
        ("Q8_0", NAMES[-2:]),
    ],
)
def test_a_type_picks_its_files(listed, tag, expected):
    assert list(find_gguf(f"some/model:{tag}", None).names) == expected


@pytest.mark.parametrize(
    ("tag", "complaint"),
    [("Q4_K", "has no GGUF.*m-Q4_K_M"), ("Q6_K", "has 2 GGUF.*a-Q6_K.*b-Q6_K")],
)
def test_a_missing_or_ambiguous_type_gets_the_choices(listed, tag, complaint):
    with pytest.raises(SetupError, match=complaint):
        find_gguf(f"some/model:{tag}", None)


def test_a_cached_variant_does_not_hide_the_type_that_was_asked_for(listed, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "cached_snapshots", lambda *_: [tmp_path])
    for name in ("m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf"):
        (tmp_path / name).touch()
    assert find_gguf("some/model:Q4_K_M", None).names == ("m-Q4_K_M.gguf",)
    assert find_gguf("some/model:Q2_K_XL", None).commit == tmp_path.name


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        entries = [
            {"type": "file", "path": k, "size": len(v), "oid": "0"} for k, v in files.items()
        ]
        if "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
        else:
            is_listing = "/tree/" in path or "/paths-info/" in path
            body = json.dumps(
                entries if is_listing else {"id": "some/model", "sha": COMMIT}
            ).encode()
        tag, span = hashlib.sha1(body).hexdigest(), self.headers["Range"]
        if span:
            first, last = map(int, re.findall(r"\d+", span))
            body = body[first : last + 1]
        self.send_response((206 if self.server.serves_parts else 403) if span else 200)
        for key, value in {
            "Content-Length": len(body),
            "ETag": tag,
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.mark.parametrize("serves_parts", [True, False])
def test_a_check_reads_only_headers_and_a_cached_model_needs_no_hub(tmp_path, serves_parts):
    gguf_writer.save(tmp_path, "llama", file="m-Q4_K_M.gguf", parts=20)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in tmp_path.glob("*.gguf")}
        server.serves_parts = serves_parts
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def find(downloads, is_offline=False):
            env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            env |= {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "no_proxy": "127.0.0.1",
            }
            env |= {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": str(int(is_offline))}
            command = [sys.executable, "-c", FIND, str(downloads)]
            assert subprocess.check_output(command, env=env, text=True) == f"29 {COMMIT}\n"
            return len(list((tmp_path / "cache").rglob("*.gguf")))

        try:
            assert find(downloads=False) == (0 if serves_parts else 2)
            assert find(downloads=True) == find(downloads=True, is_offline=True) == 2
        finally:
            server.shutdown()
