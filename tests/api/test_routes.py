"""The routes that generate nothing, and what every reply carries."""

import shutil

import jsonschema
from transformers import AutoTokenizer

from tests import tiny
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.frontend.served import ServedModel
from tokenlift_kernels.reference import ReferenceBackend


def test_models_lists_each_name_with_its_context_and_hides_the_folder(server, tiny_model):
    cards = server.call("/v1/models").json["data"]
    assert [(c["id"], c["root"], c["max_model_len"]) for c in cards] == [
        ("tiny", "tiny", 1024),
        ("gpt-4o", "tiny", 1024),
    ]
    assert server.call("/v1/models/tiny").json == cards[0]
    for answer in [server.call("/v1/models/other"), server.chat(model="other")]:
        assert answer.status == 404 and str(tiny_model) not in answer.text


def test_tokenizing_agrees_with_transformers_and_comes_back(server, tiny_model):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny_model), f"{tiny.CORPUS}<|im_end|>" * 40
    tokens = server.call("/tokenize", {"prompt": text}).json["tokens"]
    assert tokens == tokenizer.encode(text) and len(tokens) > 1024
    assert server.call("/detokenize", {"tokens": tokens}).json == {"prompt": text}

    messages = [{"role": "user", "content": "hello"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.call("/tokenize", {"messages": messages}).json["tokens"] == expected
    assert server.call("/tokenizer_info").json["eos_token"] == "<|im_end|>"
    assert server.call("/tokenize", {}).status == 400
    assert server.call("/detokenize", {"tokens": [317]}).json["error"]["param"] == "tokens"


def test_openapi_describes_each_route_and_its_body(server):
    document = server.call("/openapi.json").json
    assert {"/v1/completions", "/v1/models/{name}", "/health"} <= document["paths"].keys()
    body = document["paths"]["/v1/completions"]["post"]["requestBody"]
    schema = {**body["content"]["application/json"]["schema"], "components": document["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"prompt": [[1, 2]], "stop": "x"})
    for bad in [{"prompt": 5}, {"prompt": "a", "temperature": 3}, {"prompt": "a", "n": 0}]:
        assert not validator.is_valid(bad)


def test_cors_is_off_unless_set(server, make_server):
    def allowed(local, origin, **options):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        answer = local.call("/v1/completions", headers=headers, **options)
        return answer.headers["access-control-allow-origin"]

    page = "https://app.example"
    opened = make_server(ingress={"cors_origins": [page]})
    assert allowed(server, page, method="OPTIONS") is None
    assert allowed(opened, "https://other.example", method="OPTIONS") is None
    for options in [{"method": "OPTIONS"}, {"body": {}}, {"body": {"prompt": "a", "stream": True}}]:
        assert allowed(opened, page, **options) == page


def test_the_fingerprint_changes_with_the_output_and_with_nothing_else(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")

    def fingerprint(engine=None, **model):
        args = {"model": {"id": str(folder), **model}, "engine": engine}
        return ServedModel(resolve_config(parse_settings(args))).fingerprint("some Decoder")

    first = fingerprint()
    assert fingerprint({"threads": 1, "prefix_cache": False}, served_name="x") == first
    others = [fingerprint(dtype="float32"), fingerprint(chat_template="{{ 1 }}")]
    others.append(fingerprint(quantization="int8"))
    others.append(fingerprint({"threads": 1}, tensor_parallel=2))
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    others.append(fingerprint())
    tiny.save_model(folder, initializer_range=0.1)
    assert len({first, *others, fingerprint()}) == 7


def test_the_fingerprint_is_the_decoders_and_the_same_for_a_copy(
    server, make_server, tiny_model, tmp_path, monkeypatch
):
    folder = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copyfile)
    (folder / "notes.txt").write_text("no part of the model")
    first = server.chat().json["system_fingerprint"]
    chunks = make_server(folder).chat(stream=True, stream_options={"include_usage": True}).chunks
    assert {chunk["system_fingerprint"] for chunk in chunks} == {first}
    monkeypatch.setattr("tests.api.conftest.CpuBackend", lambda *_, **__: ReferenceBackend())
    assert make_server().chat().json["system_fingerprint"] != first
