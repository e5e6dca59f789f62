import asyncio
import logging
import os
from pathlib import Path

import pytest

from tests.client import eventually
from tokenlift.api import auth
from tokenlift.api.auth import Keyring
from tokenlift.config.settings import parse_settings
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Tenant

ASK = {"prompt": "the quick brown fox " * 20, "max_tokens": 1}
CONSOLE = Path(__file__).parents[2] / "app/tokenlift/console"
OPEN_PATHS = {"/health", "/ready", "/"} | {
    f"/console/{file.name}" for file in CONSOLE.iterdir() if file.suffix != ".html"
}


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "keys").write_text("b-key-one\n")
    return tmp_path / "keys"


@pytest.fixture
def tenants(monkeypatch, key_file):
    monkeypatch.setenv("A_KEY", "a-secret\n")
    terms = {"weight": 3, "priority": 1, "max_queue_wait_s": 5, "breaker_exempt": True}
    terms |= {"max_concurrent_requests": 2, "tokens_per_minute": 900}
    return [
        {"name": "a", "api_key_env": "A_KEY", **terms},
        {"name": "b", "api_key_file": str(key_file)},
    ]


def ask(server, key):
    return server.call("/v1/completions", ASK, headers={"Authorization": f"Bearer {key}"})


def test_a_key_in_either_header_decides_the_tenant_and_its_terms(make_server, tenants):
    server = make_server(tenants=tenants)
    assert ask(server, "a-secret").status == 200
    assert server.last_request.tenant == Tenant("a", 3, 1, 5, 2, 900, True)
    for headers in [{}, {"Authorization": "Bearer unused"}]:
        server.call("/v1/completions", ASK, headers={**headers, "X-Api-Key": "b-key-one"})
        assert server.last_request.tenant == Tenant("b")
    for wrong in ["", "a-secre", "a-secret2", "A-SECRET", "é"]:
        answer = ask(server, wrong)
        assert (answer.status, answer.json["error"]["code"]) == (401, "invalid_api_key")


def test_every_route_but_health_and_files_needs_a_key_even_one_added_later(make_server, tenants):
    server = make_server(tenants=tenants, ingress={"cors_origins": "*"})
    server.app.add_route("/new", lambda request: pytest.fail("it was reached"))
    paths = [route.path_format for route in server.app.routes] + ["/health/", "/nowhere"]
    assert {path for path in paths if server.call(path).status != 401} == OPEN_PATHS
    assert all(server.call(path, {}).status in (401, 405) for path in paths)
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert server.call("/v1/completions", method="OPTIONS", headers=preflight).status == 200


def test_a_setting_opens_the_metrics_and_nothing_else(make_server, tenants):
    server = make_server(tenants=tenants, metrics={"require_key": False})
    paths = [route.path_format for route in server.app.routes]
    opened = {path: answer.status for path in paths if (answer := server.call(path)).status != 401}
    assert opened == dict.fromkeys([*OPEN_PATHS, "/metrics"], 200)


def test_one_tenant_cannot_see_anothers_prompt_in_the_cache(make_server, tenants):
    server = make_server(tenants=tenants)
    usages = [ask(server, key).json["usage"] for key in ["a-secret", "b-key-one", "a-secret"]]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert hits == [False, False, True]


def test_keys_are_rotated_and_revoked_without_a_restart(make_server, tenants, key_file, caplog):
    caplog.set_level(logging.DEBUG)
    server = make_server(tenants=tenants)

    def accepted():
        return [
            key for key in ["b-key-one", "b-key-two", "a-secret"] if ask(server, key).status == 200
        ]

    for text, expected in [
        ("b-key-one\nb-key-two\n", ["b-key-one", "b-key-two", "a-secret"]),
        ("# b-key-one\nb-key-two\n", ["b-key-two", "a-secret"]),
        ("b-key-two\na-secret\n", ["b-key-two"]),  # a key of two tenants is neither's
    ]:
        key_file.write_text(text)
        eventually(lambda expected=expected: accepted() == expected)
    key_file.unlink()
    eventually(lambda: accepted() == ["a-secret"])
    assert "shares a key with a" in caplog.text and "can't read" in caplog.text
    assert not any(key in caplog.text for key in ["b-key-one", "b-key-two", "a-secret"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_however_it_was_saved(tenants, key_file, encoding):
    key_file.write_bytes("b-key-one \r\n\r\n  b-key-two\t# the laptop\r\n# old".encode(encoding))
    keyring = Keyring(parse_settings({"tenants": tenants}))
    found = [keyring.tenant_of(key) for key in [b"b-key-one", b"b-key-two", b"#", b"old", b""]]
    assert found == [Tenant("b"), Tenant("b"), None, None, None]


def test_a_server_does_not_start_with_keys_missing(tenants, key_file, monkeypatch):
    monkeypatch.setenv("A_KEY", " ")
    key_file.unlink()
    with pytest.raises(SetupError, match=r"A_KEY holds no key.*\n.*can't read"):
        Keyring(parse_settings({"tenants": tenants}))


def test_a_new_ingress_serves_the_others_while_one_tenants_file_is_missing(
    make_server, tenants, key_file
):
    key_file.unlink()
    server = make_server(tenants=tenants)
    assert [ask(server, key).status for key in ["a-secret", "b-key-one"]] == [200, 401]


def test_a_short_key_stops_a_start_and_is_never_taken(tenants, key_file):
    key_file.write_text("b-key-one\nsk-\n1234567\n12345678\n")
    settings = parse_settings({"tenants": tenants})
    with pytest.raises(SetupError, match="Tenant b: a key has under 8 characters"):
        Keyring(settings)
    keyring = Keyring(settings, is_strict=False)
    found = [keyring.tenant_of(key) for key in [b"b-key-one", b"sk-", b"1234567", b"12345678"]]
    assert found == [Tenant("b"), None, None, Tenant("b")]


def test_the_end_of_a_file_that_is_being_written_is_no_key(tenants, key_file, monkeypatch):
    keyring = Keyring(parse_settings({"tenants": tenants}))
    monkeypatch.setattr(auth, "REREAD_PERIOD_S", 600)

    def tenant_of(key):
        keyring._reread()
        return keyring.tenant_of(key)

    key_file.write_text("b-key-one")
    assert tenant_of(b"b-key-one") == Tenant("b"), "a known key needs no line end"
    key_file.write_text("b-key-two\nsk-project-")
    assert (tenant_of(b"b-key-two"), tenant_of(b"sk-project-")) == (Tenant("b"), None)
    os.utime(key_file, (0, 0))
    assert tenant_of(b"sk-project-") == Tenant("b"), "nor does any, once the file is at rest"


def test_revoking_a_key_ends_its_requests_and_no_others(make_server, tenants, key_file):
    key_file.write_text("b-key-one\nb-key-two\n")
    server, release, waiting = make_server(tenants=tenants), asyncio.Event(), []
    server.decoders.before_start = lambda: waiting.append(1) or release.wait()
    asks = [("b-key-one", True), ("b-key-one", False), ("b-key-two", True)]
    stream, reply, bystander = [
        server.send("/v1/completions", {**ASK, "stream": is_streamed}, headers={"x-api-key": key})
        for key, is_streamed in asks
    ]
    eventually(lambda: len(waiting) == 3)
    key_file.write_text("b-key-two\n")
    eventually(lambda: len(server.request_stats) == 2)
    stream, reply = server.read(stream), server.read(reply)
    assert stream.chunks == [reply.json] and reply.status == 401
    assert "revoked" in reply.json["error"]["message"]
    server.loop.call_soon_threadsafe(release.set)
    assert server.read(bystander).chunks[-1]["choices"][0]["finish_reason"] == "length"


def test_only_an_operator_reads_the_template_of_the_settings(make_server, tenants):
    template = "Never mention refunds. {{ messages[0].content }}"
    tenants[0]["operator"] = True
    server = make_server(tenants=tenants, model={"chat_template": template})

    def seen_by(key):
        headers, chat = {"x-api-key": key}, {"messages": [{"role": "user", "content": "Hi"}]}
        info = server.call("/tokenizer_info", headers=headers).json
        return info, server.call("/tokenize", chat, headers=headers).json

    (info, tokenized), (tenants_info, tenants_tokenized) = map(seen_by, ["a-secret", "b-key-one"])
    assert info["chat_template"] == template and tenants_info == {**info, "chat_template": None}
    assert len(tokenized.pop("tokens")) == tokenized["count"] and tenants_tokenized == tokenized
