"""From a validated body to the requests that the engine runs, one for each choice."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenlift.api.errors import ApiError
from tokenlift.api.schemas import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    ChatBody,
    CompletionBody,
    Generation,
)
from tokenlift.api.served import ServedModel
from tokenlift.api.steering import Steering, call_steering, offered_tools, text_steering
from tokenlift.protocol.request import Ban, Request, Sampling, Search
from tokenlift.text.reply.shape import ReplyShape

_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_COMPLETION_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, **_NO_PENALTIES}
_CHAT_DEFAULTS = {**_COMPLETION_DEFAULTS, "top_p": 0.95}
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_NUM_TELLING_TOKENS = 64  # at the end of a prompt: enough for any tag, spelled byte by byte
_COLDEST = 1e-5  # below this, dividing by the temperature only risks overflow


@dataclass(frozen=True)
class Job:
    body: Generation
    requests: list[Request]  # prompt by prompt, n choices each
    echoes: list[str] | None = None  # for each prompt, the text that its choices start with
    generates: bool = True  # not at max_tokens 0, where the engine's one token is dropped
    steering: Steering = field(default_factory=Steering)
    stops: tuple[str, ...] = ()
    begins_reply: bool = False  # as opposed to going on with a text

    @property
    def keeps_stop(self) -> bool:
        is_asked = self.body.include_stop_str_in_output or self.body.no_stop_trim
        return is_asked and self.steering.is_text_free

    @property
    def skips_special(self) -> bool | None:
        """A grammar counts the markers that print as text, so those can't be skipped."""
        skips = self.body.skip_special_tokens
        return None if skips and self.steering.grammar else skips


def chat_job(body: ChatBody, model: ServedModel) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs set to true.", "top_logprobs")
    asked = body.max_completion_tokens or body.max_tokens
    defaults = {**_CHAT_DEFAULTS, **model.plan.model.generation.chat_sampling}
    sampling = _sampling(body, model, asked, defaults)
    sampling = replace(sampling, num_logprobs=body.top_logprobs if body.logprobs else None)
    tools = offered_tools(body)
    prompt = model.encode_chat(body.messages, body, tools)
    assert model.template
    form = model.template.variant(bool(tools), bool(body.documents)).format
    begun = body.continue_final_message and body.messages[-1].content
    prompt_end = model.vocabulary.decode(prompt[-_NUM_TELLING_TOKENS:])
    shape = ReplyShape(
        form, form.position_within(begun) if begun else form.position_after(prompt_end)
    )
    steering = call_steering(body, tools, shape) if tools else text_steering(body, shape)
    if not body.ignore_eos:
        stop_tokens = {*sampling.stop_tokens, *model.end_of_turn_tokens}
        sampling = replace(sampling, stop_tokens=tuple(stop_tokens))
    requests = _requests([prompt], _common(body, sampling, steering, model), body.n, model)
    return Job(body, requests, steering=steering, stops=_stops(body, model), begins_reply=not begun)


def completion_job(body: CompletionBody, model: ServedModel) -> Job:
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(f"The number of prompts times n must be at most {MAX_CHOICES}.", "n")
    limits = (body.max_completion_tokens, body.max_tokens)
    default = max(_COMPLETION_MAX_TOKENS, body.min_tokens)
    asked = next((limit for limit in limits if limit is not None), default)
    sampling = replace(
        _sampling(body, model, asked, _COMPLETION_DEFAULTS),
        num_logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    prompts = [model.encode_prompt(prompt, body.add_special_tokens) for prompt in body.prompt]
    echoes = None
    if body.echo:
        echoes = [p if isinstance(p, str) else model.vocabulary.decode(p) for p in body.prompt]
    steering = text_steering(body)
    requests = _requests(prompts, _common(body, sampling, steering, model), body.n, model)
    return Job(body, requests, echoes, asked > 0, steering, _stops(body, model))


def _stops(body: Generation, model: ServedModel) -> tuple[str, ...]:
    own = () if body.ignore_eos else model.plan.model.generation.stop_strings
    return tuple(filter(None, [*body.stop, *own]))


def _control_tokens(texts: Iterable[str], model: ServedModel) -> list[int]:
    """A control token has no text to match, so one that is named by its spelling is looked up."""
    tokens = (model.vocabulary.control_token_of.get(text) for text in texts)
    return [token for token in tokens if token is not None and token < model.plan.model.vocab_size]


def _sampling(
    body: Generation, model: ServedModel, asked: int | None, defaults: Mapping[str, Any]
) -> Sampling:
    model.check_name(body.model)
    if body.best_of not in (None, 1, body.n) and not body.use_beam_search:
        raise ApiError("best_of needs use_beam_search.", "best_of", code="unsupported_parameter")
    if asked is not None and body.min_tokens > asked:
        raise ApiError("min_tokens is more than max_tokens.", "min_tokens")
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    model.check_tokens(logit_bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")

    cap = model.plan.settings.limits.max_output_tokens
    if model.plan.model.generation.is_greedy:
        defaults = {**defaults, "temperature": 0.0}
    stop_tokens = {*body.stop_token_ids, *_control_tokens(_stops(body, model), model)}
    rules = {**defaults, **body.model_dump(include=set(defaults), exclude_none=True)}
    if body.repeat_last_n == 0:
        rules |= _NO_PENALTIES
    elif body.repeat_last_n != -1 and any(
        getattr(body, name) not in (None, off) for name, off in _NO_PENALTIES.items()
    ):
        message = "repeat_last_n is not supported: the penalties look at the whole text. Use -1."
        raise ApiError(message, "repeat_last_n", code="unsupported_parameter")
    if rules["temperature"] < _COLDEST:
        rules["temperature"] = 0.0
    rules["top_k"] = min(max(rules["top_k"], 0), model.plan.model.vocab_size)
    return Sampling(
        max_tokens=cap if asked is None else min(max(asked, 1), cap),
        min_tokens=min(body.min_tokens, cap),
        stop_tokens=tuple({*stop_tokens, *(() if body.ignore_eos else model.eos_tokens)}),
        seed=secrets.randbits(64) if body.seed is None else body.seed,
        logit_bias=logit_bias,
        **rules,
    )


def _common(
    body: Generation, sampling: Sampling, steering: Steering, model: ServedModel
) -> Request:
    """What all of a job's requests have in common."""
    ban = Ban(tuple(body.bad_words), body.bad_words_whole) if body.bad_words else None
    if not steering.is_text_free:  # as with stop strings, text must not cut it short
        bytes_of = model.vocabulary.bytes_of
        own = model.eos_tokens | model.end_of_turn_tokens
        ends = [t for t in sampling.stop_tokens if t in own or not bytes_of[t]]
        sampling = replace(sampling, stop_tokens=tuple(ends))
    named = [(token,) for token in _control_tokens(body.bad_words, model)]
    banned_tokens = (*model.plan.model.generation.banned_tokens, *named)
    common = Request(
        "", (), sampling, ban=ban, banned_tokens=banned_tokens, cache_salt=body.cache_salt
    )
    if not body.use_beam_search:
        return common
    width, most = body.best_of or body.n, model.plan.settings.limits.max_beam_width
    if not most:
        message = "use_beam_search is off on this server (limits.max_beam_width is 0)."
        raise ApiError(message, "use_beam_search", code="unsupported_parameter")
    if not body.n <= width <= most:
        name = "best_of" if body.best_of else "n"
        raise ApiError(
            f"{name}: the beam width must be from n to limits.max_beam_width ({most}).", name
        )
    conflicts = {
        "stream": body.stream,
        "logprobs": sampling.num_logprobs is not None,
        "repetition_penalty": body.repetition_penalty not in (None, 1),
        steering.grammar.param if steering.grammar else "": steering.grammar,
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), ""):
        message = f"{name} is not supported with use_beam_search."
        raise ApiError(message, name, code="unsupported_parameter")
    # Enough of each beam's best tokens that `width` of them are no stop tokens.
    count = min(width + len(sampling.stop_tokens), MAX_TOP_LOGPROBS, model.plan.model.vocab_size)
    sampling = replace(sampling, temperature=0.0, repetition_penalty=1.0, num_logprobs=count)
    return replace(common, sampling=sampling, search=Search(width, body.length_penalty))


def _requests(
    prompts: list[list[int]], common: Request, n: int, model: ServedModel
) -> list[Request]:
    requests = []
    for prompt in prompts:
        max_tokens = min(common.sampling.max_tokens, model.plan.max_context - len(prompt))
        for choice in range(n):
            own = replace(common.sampling, max_tokens=max_tokens, choice=choice)
            requests.append(replace(common, id=secrets.token_hex(12), prompt=prompt, sampling=own))
    return requests
