import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.client import Stream
from tests.cluster.conftest import PACED
from tests.servers import serve_run

expect.set_options(timeout=60_000)

NUM_ROWS = 4
MARKUP = '<img src="x" id="injected">'
TENANTS = {"ops": "operator-key", MARKUP: "guest-key", "lone": "lone-key"}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
    with serve_run(
        variables={f"KEY_{index}": key for index, key in enumerate(TENANTS.values())},
        import_path=PACED,
        model={"id": str(folder), "served_name": "tiny"},
        engine={"threads": 1, "max_batch_size": NUM_ROWS},
        autoscaling={"max_replicas": 1},
        limits={"max_output_tokens": 150},
        scheduling={"max_queue_wait_s": 600},
        tenants=[
            {"name": name, "api_key_env": f"KEY_{index}", "operator": name == "ops"}
            for index, name in enumerate(TENANTS)
        ],
    ) as started:
        started.wait_for_log("Ready: ")
        yield started


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    no_other_host = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=[no_other_host],
            ignore_default_args=["--disable-back-forward-cache"],
        )


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".message.assistant").last


@contextlib.contextmanager
def load(server, count, length, key="guest-key"):
    """Streams that repeat themselves, so that drafts are made."""
    body = {"prompt": "the quick " * 40, "max_tokens": length, "ignore_eos": True}
    body |= {"logit_bias": {"20": 100, "21": 100}}
    streams = [Stream(server, body, key) for _ in range(count)]
    try:
        yield streams
    finally:
        for stream in streams:
            stream.leave()
