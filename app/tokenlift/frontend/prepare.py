"""Checks and tokenizes a request, and makes the engine's requests from it: one for each choice."""

import secrets
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenlift.frontend.constraints import (
    ReplyConstraints,
    check_tools,
    constrain_calls,
    constrain_text,
)
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.prompts import encode_conversation, encode_prompt
from tokenlift.frontend.request import (
    MAX_TOP_LOGPROBS,
    Conversation,
    GenerationRequest,
    Prompts,
)
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.request import Request, Sampling, Search
from tokenlift.text.reply.shape import ReplyShape

NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_PROMPT_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, **NO_PENALTIES}
_CHAT_DEFAULTS = {**_PROMPT_DEFAULTS, "top_p": 0.95}
_NUM_TAIL_TOKENS = 64  # a prompt's last tag fits in this many, even if spelled byte by byte
_MIN_TEMPERATURE = 1e-5  # a lower one is greedy in effect, and dividing by it could overflow


@dataclass(frozen=True)
class PreparedRequest:
    """The engine's requests, and the rules by which their output becomes text."""

    engine_requests: list[Request]  # prompt by prompt, n choices each
    echoes: list[str]  # for each prompt, the text that its choices start with
    constraints: ReplyConstraints
    stop_strings: tuple[str, ...]
    keeps_stop: bool
    skips_special_tokens: bool | None
    generates: bool  # False at max_tokens 0, where the engine's one token is dropped
    begins_reply: bool  # False if the output continues a text


def prepare(request: GenerationRequest, model: ServedModel) -> PreparedRequest:
    given, sampling = request.input, _sampling(request, model)
    if isinstance(given, Prompts):
        prompts = [array("i", encode_prompt(one, given, model)) for one in given.items]
        echoes = [_text_of(prompt, model) if given.echo else "" for prompt in given.items]
        constraints, begins_reply = constrain_text(request.constraint), False
    else:
        check_tools(given.tools, request.tool_choice)
        prompts, echoes = [array("i", encode_conversation(given, model))], [""]
        constraints = _chat_constraints(request, given, prompts[0], model)
        begins_reply = not _begun_reply(given)

    common = _common_request(request, sampling, constraints, model)
    if request.beam_search:
        common = _with_beam_search(common, request, constraints, model)
    skips_special = request.skips_special_tokens
    return PreparedRequest(
        _engine_requests(prompts, common, request.n, model),
        echoes,
        constraints,
        _stop_strings(request, model),
        keeps_stop=request.stops.is_kept and constraints.is_text_free,
        # A grammar counts the markers that print as text, so those can't be skipped.
        skips_special_tokens=None if skips_special and constraints.grammar else skips_special,
        generates=request.max_tokens != 0,
        begins_reply=begins_reply,
    )


def _text_of(prompt: str | list[int], model: ServedModel) -> str:
    return prompt if isinstance(prompt, str) else model.vocabulary.decode(prompt)


def _begun_reply(conversation: Conversation) -> str | None:
    """The text of the last message, if the model is to continue it."""
    return conversation.messages[-1].content if conversation.ending == "continued" else None


def _chat_constraints(
    request: GenerationRequest,
    conversation: Conversation,
    prompt: Sequence[int],
    model: ServedModel,
) -> ReplyConstraints:
    assert model.template
    form = model.template.variant(bool(conversation.tools), bool(conversation.documents)).format
    if begun := _begun_reply(conversation):
        position = form.position_within(begun)
    else:
        position = form.position_after(model.vocabulary.decode(prompt[-_NUM_TAIL_TOKENS:]))
    shape = ReplyShape(form, position)
    if conversation.tools:
        return constrain_calls(conversation, request.tool_choice, request.constraint, shape)
    return constrain_text(request.constraint, shape)


def _sampling(request: GenerationRequest, model: ServedModel) -> Sampling:
    params, asked = request.sampling, request.max_tokens
    if asked is not None and request.min_tokens > asked:
        raise RequestError("min_tokens is more than max_tokens.", "min_tokens")
    model.check_tokens(params.logit_bias, "logit_bias")
    model.check_tokens(request.stops.token_ids, "stop_token_ids")

    rules = {
        name: default if (value := getattr(params, name)) is None else value
        for name, default in _sampling_defaults(request, model).items()
    }
    if params.disables_penalties:
        rules |= NO_PENALTIES
    if rules["temperature"] < _MIN_TEMPERATURE:
        rules["temperature"] = 0.0
    rules["top_k"] = min(max(rules["top_k"], 0), model.config.model.vocab_size)
    cap = model.config.settings.limits.max_output_tokens
    is_echoed = isinstance(request.input, Prompts) and request.input.echo
    return Sampling(
        max_tokens=cap if asked is None else min(max(asked, 1), cap),
        min_tokens=min(request.min_tokens, cap),
        stop_tokens=_stop_tokens(request, model),
        seed=secrets.randbits(64) if params.seed is None else params.seed,
        logit_bias=params.logit_bias,
        num_logprobs=request.num_logprobs,
        score_prompt=is_echoed and request.num_logprobs is not None,
        **rules,
    )


def _sampling_defaults(request: GenerationRequest, model: ServedModel) -> Mapping[str, Any]:
    recommended, defaults = model.config.checkpoint.generation, _PROMPT_DEFAULTS
    if isinstance(request.input, Conversation):
        defaults = {**_CHAT_DEFAULTS, **recommended.chat_sampling}
    return {**defaults, "temperature": 0.0} if recommended.is_greedy else defaults


def _stop_strings(request: GenerationRequest, model: ServedModel) -> tuple[str, ...]:
    own = () if request.stops.ignores_eos else model.config.checkpoint.generation.stop_strings
    return tuple(filter(None, [*request.stops.strings, *own]))


def _stop_tokens(request: GenerationRequest, model: ServedModel) -> tuple[int, ...]:
    tokens = {*request.stops.token_ids, *_control_tokens(_stop_strings(request, model), model)}
    if not request.stops.ignores_eos:
        tokens |= model.eos_tokens
        if isinstance(request.input, Conversation):
            tokens |= model.end_of_turn_tokens
        elif request.input.suffix:
            tokens |= model.end_of_middle_tokens
    return tuple(tokens)


def _control_tokens(texts: Iterable[str], model: ServedModel) -> set[int]:
    """The control tokens that these texts spell. They print nothing, so only their ids match."""
    return model.writable(map(model.vocabulary.control_token_of.get, texts))


def _common_request(
    request: GenerationRequest,
    sampling: Sampling,
    constraints: ReplyConstraints,
    model: ServedModel,
) -> Request:
    """What the engine's requests for all choices have in common."""
    if not constraints.is_text_free:
        # A stop token that prints text could cut a constrained reply short, as a stop string could.
        bytes_of = model.vocabulary.bytes_of
        own = model.eos_tokens | model.end_of_turn_tokens
        ends = [token for token in sampling.stop_tokens if token in own or not bytes_of[token]]
        sampling = replace(sampling, stop_tokens=tuple(ends))
    named = _control_tokens(request.ban.phrases, model) if request.ban else []
    return Request(
        "",
        (),
        sampling,
        ban=request.ban,
        banned_tokens=(
            *model.config.checkpoint.generation.banned_tokens,
            *((one,) for one in named),
        ),
        cache_salt=request.cache_salt,
        wants_notices=request.wants_notices,
    )


def _with_beam_search(
    common: Request, request: GenerationRequest, constraints: ReplyConstraints, model: ServedModel
) -> Request:
    search = request.beam_search
    assert search
    width, max_width = search.width or request.n, model.config.settings.limits.max_beam_width
    if not max_width:
        message = "use_beam_search is off on this server (limits.max_beam_width is 0)."
        raise RequestError(message, "use_beam_search", "unsupported_parameter")
    if not request.n <= width <= max_width:
        field = "best_of" if search.width else "n"
        message = f"{field}: the beam width must be from n to limits.max_beam_width ({max_width})."
        raise RequestError(message, field)
    conflicts = {
        "stream": request.is_streamed,
        "logprobs": request.num_logprobs is not None,
        "repetition_penalty": request.sampling.repetition_penalty not in (None, 1),
    }
    if constraints.grammar:
        conflicts[constraints.grammar.field] = True
    if field := next((name for name, is_set in conflicts.items() if is_set), ""):
        message = f"{field} is not supported with use_beam_search."
        raise RequestError(message, field, "unsupported_parameter")
    # Ask for enough of each beam's best tokens that `width` of them are not stop tokens.
    sampling = common.sampling
    count = min(width + len(sampling.stop_tokens), MAX_TOP_LOGPROBS, model.config.model.vocab_size)
    sampling = replace(sampling, temperature=0.0, repetition_penalty=1.0, num_logprobs=count)
    return replace(common, sampling=sampling, search=Search(width, search.length_penalty))


def _engine_requests(
    prompts: Sequence[Sequence[int]], common: Request, n: int, model: ServedModel
) -> list[Request]:
    requests = []
    for prompt in prompts:
        max_tokens = min(common.sampling.max_tokens, model.config.max_context - len(prompt))
        for choice in range(n):
            own = replace(common.sampling, max_tokens=max_tokens, choice=choice)
            requests.append(replace(common, id=secrets.token_hex(12), prompt=prompt, sampling=own))
    return requests
