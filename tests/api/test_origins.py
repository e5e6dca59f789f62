"""What a web page in the user's browser can get from the server."""

import json

import pytest
from starlette.testclient import TestClient

from tokenlift.api.app import create_app
from tokenlift.frontend.served import ServedModel


def post_as_a_form_would(server, **headers):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    return server.call("/v1/completions", body, headers={"Content-Type": "text/plain", **headers})


@pytest.mark.parametrize(
    "origin", ["http://page.example", "null", "", "http://127.0.0.1:1", "http://127.0.0.1"]
)
def test_a_page_of_another_origin_generates_nothing(server, origin):
    num_requests = len(server.decoders.requests)
    answer = post_as_a_form_would(server, Origin=origin)
    assert (answer.status, answer.json["error"]["code"]) == (403, "origin_not_allowed")
    assert len(server.decoders.requests) == num_requests


def test_the_servers_own_pages_are_served_also_through_a_proxy(server):
    assert post_as_a_form_would(server, Origin=server.url).status == 200
    proxied = {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}
    assert post_as_a_form_would(server, **proxied).status == 200
    assert post_as_a_form_would(server, **proxied, Host="llm.example").status == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((own, 200) for own in ["localhost", "LOCALHOST.:80", "[::1]:8000", "a.localhost:1"]),
        *(
            (other, 403)
            for other in ["page.example:8000", "127.0.0.1.page.example", "[", "10.0.0.1"]
        ),
    ],
)
def test_a_keyless_server_on_loopback_answers_only_to_its_own_names(server, host, status):
    for path in ["/server_info", "/"]:
        assert server.call(path, headers={"Host": host}).status == status


def test_settings_list_further_origins_and_hosts_however_they_are_typed(make_server):
    ingress = {"cors_origins": "https://App.example:443/", "allowed_hosts": ["LLM.example:8000"]}
    server = make_server(ingress=ingress)
    answer = post_as_a_form_would(server, Origin="https://app.example", Host="llm.example")
    assert answer.status == 200
    assert answer.headers["access-control-allow-origin"] == "https://app.example"
    assert post_as_a_form_would(server, Origin="http://app.example").status == 403


def test_any_host_will_do_behind_keys_or_a_gateway(server, make_server, monkeypatch):
    monkeypatch.setenv("KEY", "a-secret")
    keyed = make_server(tenants=[{"name": "a", "api_key_env": "KEY"}])
    headers = {"Host": "llm.example", "x-api-key": "a-secret"}
    assert post_as_a_form_would(keyed, **headers).status == 200
    assert post_as_a_form_would(keyed, **headers, Origin="http://page.example").status == 403

    parts = (
        ServedModel(server.config),
        server.decoders,
        server.responses,
        server.closing,
        server.monitor,
    )
    public = TestClient(create_app(*parts, is_on_loopback=False), "http://llm.example")
    assert public.get("/health").status_code == 200
