"""What one tenant leaves in the console, the next one in that tab neither sees nor sends."""

import asyncio
import contextlib
import socket
from unittest import mock

import pytest
from playwright.sync_api import expect

from tests.api.conftest import serving
from tests.client import eventually
from tests.dashboards.conftest import say

SAID, UNSENT = "my salary is", "and my address"


@pytest.fixture
def tenants(tmp_path):
    for name in ("alice", "bob"):
        (tmp_path / name).write_text(f"key-of-{name}")
    return [{"name": name, "api_key_file": str(tmp_path / name)} for name in ("alice", "bob")]


@pytest.fixture
def start(tiny_model):
    """Each server takes the place of the one before, at the same address."""
    ports, listen = [0], socket.create_server
    with contextlib.ExitStack() as stack:

        def start(tenants=()):
            stack.close()
            with mock.patch("socket.create_server", lambda _: listen(("127.0.0.1", ports[-1]))):
                limits = {"max_output_tokens": 8}
                server = stack.enter_context(serving(tiny_model, tenants=tenants, limits=limits))
            ports.append(server.port)
            return server

        yield start


@pytest.fixture
def page(start, browser):
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


def sign_in(page, name):
    page.get_by_label("API key").fill(f"key-of-{name}")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#diagnosis")).to_contain_text(f"You see the requests of {name}.")


def leave_traces(page):
    expect(say(page, SAID).locator(".text")).not_to_be_empty()
    expect(page.locator(".cohort")).to_have_count(1)
    page.get_by_label("Message").press_sequentially(UNSENT)


def assert_no_trace(page):
    """Hidden elements and the undo history count too."""
    if page.get_by_label("Message").is_visible():
        page.get_by_label("Message").press("Control+z")
    held = page.evaluate("JSON.stringify([sessionStorage, localStorage])") + page.content()
    assert SAID not in held and "requests of alice" not in held
    assert page.get_by_label("Message").input_value() == ""
    assert page.locator(".message, .cohort, .request").count() == 0


def assert_the_chat_starts_afresh(page):
    with page.expect_request("**/chat/completions") as sent:
        say(page, "hello")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("how", ["revoked", "changed"])
def test_the_next_key_gets_nothing_of_the_last_ones(page, start, tenants, tmp_path, how):
    page.goto(start(tenants).url)
    sign_in(page, "alice")
    leave_traces(page)
    if how == "revoked":
        (tmp_path / "alice").write_text("")
        expect(page.get_by_role("alert")).to_have_text("That key is not known.")
    else:
        page.get_by_role("button", name="Change key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert_no_trace(page)
    assert "key-of-alice" not in page.evaluate("JSON.stringify(sessionStorage)")
    sign_in(page, "bob")
    assert_no_trace(page)
    assert_the_chat_starts_afresh(page)


def test_a_keyless_chat_is_gone_once_the_server_wants_keys(page, start, tenants):
    page.goto(start().url)
    leave_traces(page)
    start(tenants)
    sign_in(page, "bob")
    assert_no_trace(page)
    assert_the_chat_starts_afresh(page)


def test_a_key_that_passes_to_another_tenant_takes_nothing_along(page, start, tenants, tmp_path):
    page.goto(start(tenants).url)
    sign_in(page, "alice")
    leave_traces(page)
    start([{"name": "carol", "api_key_file": str(tmp_path / "alice")}])
    expect(page.locator("#diagnosis")).to_contain_text("You see the requests of carol.")
    assert_no_trace(page)
    assert_the_chat_starts_afresh(page)


def test_a_reply_on_its_way_is_cancelled_and_leaves_nothing(page, start, tenants, tmp_path):
    server = start(tenants)
    server.decoders.before_start = lambda: asyncio.sleep(3600)
    page.goto(server.url)
    sign_in(page, "alice")
    with page.expect_request("**/chat/completions"):
        say(page, SAID)
    (tmp_path / "alice").write_text("")
    sign_in(page, "bob")
    eventually(lambda: server.request_stats)
    assert_no_trace(page)
    assert_the_chat_starts_afresh(page)


def test_the_back_button_brings_nothing_back(page, start, tenants):
    page.goto(url := start(tenants).url)
    sign_in(page, "alice")
    leave_traces(page)
    page.goto(f"{url}/?again")
    page.get_by_role("button", name="Change key").click()
    sign_in(page, "bob")
    page.go_back(wait_until="commit")
    expect(page.locator("#diagnosis")).to_contain_text("You see the requests of bob.")
    assert_no_trace(page)
