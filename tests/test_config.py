import pytest

from tokenlift.config.settings import Settings, parse_settings
from tokenlift.protocol.errors import SetupError


def test_values_load_the_same_however_people_write_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    loose = {
        "model": {"id": "~/llama", "dtype": "BFloat16", "max_context": "2048", "aliases": "a"},
        "engine": {"threads": "AUTO", "prefix_cache": "false", "max_batch_size": "8"},
        "slo": {"tpot_ms": "25.5"},
        "limits": None,
    }
    exact = {
        "model": {
            "id": "/home/user/llama",
            "dtype": "bfloat16",
            "max_context": 2048,
            "aliases": ["a"],
        },
        "engine": {"threads": "auto", "prefix_cache": False, "max_batch_size": 8},
        "slo": {"tpot_ms": 25.5},
    }
    assert parse_settings(loose) == parse_settings(exact) != Settings()


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"engine": {"thread": 2}}, "engine.thread is not a setting. Did you mean threads?"),
        ({"modle": {}}, "Did you mean model?"),
        ({"model": {"threads": 2}}, "Did you mean engine.threads?"),
        ({"zzz": 1}, "Known keys: model, engine"),
        ({"model": "llama"}, "model must be a section"),
        ({"engine": {"threads": 0}}, "engine.threads: must be a whole number above 0, or auto"),
        ({"engine": {"threads": True}}, "engine.threads"),
        ({"model": {"dtype": "int4"}}, "model.dtype: Input should be 'auto'"),
        ({"slo": {"tpot_ms": float("nan")}}, "slo.tpot_ms"),
        ({"engine": {"max_batch_size": "big"}}, "above 0, or slo"),
        ({"scheduling": {"max_queue_delay_ms": 5}}, "need dynamic or static batching"),
        ({"scheduling": {"batching": "dynamic", "preferred_batch_sizes": 65}}, "max_batch_size"),
        ({"autoscaling": {"min_replicas": 3, "max_replicas": 2}}, "is more than max_replicas"),
        ({"breaker": {"threshold": 85}}, "breaker.threshold"),
        ({"tenants": [{"name": "a"}]}, "needs an api_key_env or an api_key_file"),
        ({"tenants": [{"name": "a", "api_key_env": "A"}] * 2}, "two tenants have the name a"),
        ({"tenants": [{"name": "a", "api_key_env": "A", "wieght": 2}]}, "Did you mean weight?"),
        ({"engine": {"max_step_tokens": 8}}, "raise the first or lower the second"),
    ],
)
def test_a_bad_setting_is_named(args, complaint):
    with pytest.raises(SetupError) as caught:
        parse_settings(args)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    "tenant",
    [{"name": "a", "api_key_env": "sk-secret"}, {"name": "a", "api_key": "sk-secret"}, "sk-secret"],
)
def test_a_key_pasted_into_the_settings_is_refused_and_not_repeated(tenant):
    with pytest.raises(SetupError) as caught:
        parse_settings({"tenants": [tenant]})
    assert "secret" not in str(caught.value)
