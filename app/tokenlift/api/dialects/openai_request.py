"""Reads the fields that Chat Completions and Completions share into a neutral request."""

import json
from dataclasses import replace
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.dialects.schemas import GenerationBody, ResponseFormat
from tokenlift.api.dialects.shared_request import ANY_OBJECT, shared_request
from tokenlift.api.errors import ApiError
from tokenlift.frontend.request import (
    BeamSearch,
    ConstraintSpec,
    Conversation,
    GenerationRequest,
    Prompts,
)


def choices_request(body: GenerationBody, given: Prompts | Conversation) -> GenerationRequest:
    """Each dialect adds `max_tokens` and `num_logprobs`, which the two spell differently."""
    if body.best_of not in (None, 1, body.n) and not body.use_beam_search:
        raise ApiError("best_of needs use_beam_search.", "best_of", code="unsupported_parameter")
    return replace(
        shared_request(body, given),
        n=body.n,
        constraint=_constraint_spec(body),
        beam_search=BeamSearch(body.best_of, body.length_penalty) if body.use_beam_search else None,
        wants_notices=body.stream and body.stream_options.include_progress,
        wants_running_usage=body.stream and body.stream_options.continuous_usage_stats,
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
        ConstraintSpec("json", ANY_OBJECT if outputs.json_object else None, f"{prefix}json_object"),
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
        return schema or ANY_OBJECT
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
