"""Reads the fields that Chat Completions and Completions share into a neutral request."""

import json
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.dialects.schemas import GenerationBody, ResponseFormat
from tokenlift.api.errors import ApiError
from tokenlift.frontend.prepare import NO_PENALTIES
from tokenlift.frontend.request import (
    BeamSearch,
    ConstraintSpec,
    Conversation,
    GenerationRequest,
    Prompts,
    SamplingParams,
    Stops,
)
from tokenlift.protocol.request import Ban

_ANY_OBJECT = {"type": "object"}


def shared_request(body: GenerationBody, given: Prompts | Conversation) -> GenerationRequest:
    """Each dialect adds `max_tokens` and `num_logprobs`, which the two spell differently."""
    if body.best_of not in (None, 1, body.n) and not body.use_beam_search:
        raise ApiError("best_of needs use_beam_search.", "best_of", code="unsupported_parameter")
    keeps_stop = body.include_stop_str_in_output or body.no_stop_trim
    return GenerationRequest(
        given,
        n=body.n,
        min_tokens=body.min_tokens,
        sampling=_sampling(body),
        stops=Stops(body.stop, body.stop_token_ids, body.ignore_eos, keeps_stop),
        constraint=_constraint_spec(body),
        ban=Ban(tuple(body.bad_words), body.bad_words_whole) if body.bad_words else None,
        beam_search=BeamSearch(body.best_of, body.length_penalty) if body.use_beam_search else None,
        skips_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        is_streamed=body.stream,
        wants_notices=body.stream and body.stream_options.include_progress,
        wants_running_usage=body.stream and body.stream_options.continuous_usage_stats,
    )


def _sampling(body: GenerationBody) -> SamplingParams:
    if body.repeat_last_n not in (-1, 0) and any(
        getattr(body, name) not in (None, off) for name, off in NO_PENALTIES.items()
    ):
        message = "repeat_last_n is not supported: the penalties look at the whole text. Use -1."
        raise ApiError(message, "repeat_last_n", code="unsupported_parameter")
    return SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        disables_penalties=body.repeat_last_n == 0,
        seed=body.seed,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
    )


def _constraint_spec(body: GenerationBody) -> ConstraintSpec | None:
    """OpenAI, vLLM, SGLang and llama.cpp each have their own fields for it. Only one may be set."""
    outputs, prefix = body.structured_outputs, "structured_outputs."
    schema = _schema_of(body.response_format)
    own_schema = None if body.json_schema == "" else body.json_schema
    candidates = [
        ConstraintSpec("json", schema, "response_format"),
        ConstraintSpec("json", _parsed_schema(own_schema, "json_schema"), "json_schema"),
        ConstraintSpec("json", _parsed_schema(outputs.json_, f"{prefix}json"), f"{prefix}json"),
        ConstraintSpec(
            "json", _ANY_OBJECT if outputs.json_object else None, f"{prefix}json_object"
        ),
        ConstraintSpec("regex", outputs.regex, f"{prefix}regex"),
        ConstraintSpec("grammar", outputs.grammar, f"{prefix}grammar"),
        ConstraintSpec("choice", outputs.choice, f"{prefix}choice"),
        ConstraintSpec("regex", body.regex or None, "regex"),
        ConstraintSpec("grammar", body.grammar or None, "grammar"),
        ConstraintSpec("grammar", body.ebnf or None, "ebnf"),
    ]
    specs = [spec for spec in candidates if spec.value is not None]
    if len(specs) > 1:
        fields = " and ".join(spec.field for spec in specs)
        raise ApiError(f"Give only one of {fields}.", specs[-1].field)
    return specs[0] if specs else None


def _schema_of(form: ResponseFormat) -> dict[str, Any] | None:
    param = "response_format"
    schema = form.json_schema.schema_ if form.json_schema else form.schema_
    if form.json_schema and form.schema_ not in (None, schema):
        raise ApiError(f"Give only one of {param}.json_schema and {param}.schema.", param)
    if form.type == "json_object":
        return schema or _ANY_OBJECT
    if schema is None:
        if form.type == "json_schema":
            name = f"{param}.json_schema"
            raise ApiError(f"{name} is required.", name, code="missing_required_parameter")
        return None
    if form.type == "text":
        raise ApiError(f"{param} has a schema, so its type must be json_schema.", f"{param}.type")
    return schema


def _parsed_schema(schema: Any, param: str) -> dict[str, Any] | None:
    if schema is None:
        return None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ApiError(f"{param} must be a JSON schema: an object, or its text.", param)
    check_json(schema, (param,))  # a schema sent as text was not part of the body's check
    return schema
