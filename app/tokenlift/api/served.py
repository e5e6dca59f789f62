"""The served model as clients see it: its names, and its text on the way in."""

import hashlib
import json
from collections.abc import Collection, Sequence
from importlib import metadata
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.errors import ApiError
from tokenlift.api.grammars import Grammars
from tokenlift.api.refusals import Refusals
from tokenlift.api.schemas import Message, Prompt, Rendering, ToolCall, ToolSpec
from tokenlift.config.resolve import Plan
from tokenlift.protocol.request import Request, Tenant
from tokenlift.text.chat import ChatTemplate, Ending, TemplateRefusal, Variant, load_template
from tokenlift.text.phrases import WordBan, compile_ban, cursor_after
from tokenlift.text.reply.format import Call
from tokenlift.text.tokenizer import Tokenizer, TooLong


class ServedModel:
    def __init__(self, plan: Plan) -> None:
        settings = plan.settings.model
        self.plan = plan
        self.names = list(dict.fromkeys([plan.served_name, *settings.aliases]))
        self.tokenizer = Tokenizer(plan.model.files.folder(), plan.model.vocab_size)
        self.vocabulary = self.tokenizer.vocabulary
        self.template = load_template(
            self.tokenizer, plan.chat_template, plan.model.eos_tokens, settings.reply_format
        )
        self.tokenizer.check_fit(
            plan.model.vocab_size, self.template.sample_prompt() if self.template else []
        )
        added = self.vocabulary.added_token_of.items()
        self.added_token_of = {one: token for one, token in added if token < plan.model.vocab_size}
        ends = self.template.end_tokens if self.template else set()
        self.end_of_turn_tokens = {token for token in ends if token < plan.model.vocab_size}
        self.refusals = Refusals()
        self.grammars = Grammars()
        self._operators_bans = [(plan.ban, compile_ban(plan.ban))] if plan.ban else []
        self._facts = _facts_behind_a_reply(plan)
        # Some checkpoints end a turn with a token that only their tokenizer names.
        eos = {*plan.model.eos_tokens, self.tokenizer.pretrained.eos_token_id} - {None}
        self.eos_tokens = {token for token in eos if token < plan.model.vocab_size}

    def describe_format(self, tenant: Tenant | None = None) -> dict[str, Any] | None:
        """How the model writes calls and thinking, as far as its template has shown."""
        if not self.template:
            return None
        for_tools = self.template.variant(has_tools=True)
        if tenant and not self.shows_template_to(tenant):
            return {"tool_calls": for_tools.format.name, "refusal": for_tools.flaw}
        thought = self.template.variant().format.thought
        calls = for_tools.format.calls
        return {
            "tool_calls": for_tools.format.name,
            "example": calls and calls.write([Call("NAME", {"KEY": "VALUE"})]),
            "refusal": for_tools.flaw,
            "thinking": thought and [thought.opening, thought.closing],
        }

    def fingerprint(self, numerics: str) -> str:
        """Covers all that can change a seeded reply. `numerics` is what its Decoder reports."""
        return f"fp_{hashlib.sha256(f'{self._facts} {numerics}'.encode()).hexdigest()[:12]}"

    def check_name(self, name: str) -> None:
        """The id is taken too, but never listed: a served name is there to hide it."""
        if name and name not in self.names and name != self.plan.settings.model.id:
            known = ", ".join(self.names)
            message = f"The model {name[:200]!r} does not exist. This server has: {known}."
            raise ApiError(message, "model", 404, "model_not_found")

    def shows_template_to(self, tenant: Tenant) -> bool:
        """A template from the settings may hold the operator's own instructions."""
        return tenant.is_operator or self.plan.chat_template is None

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        size = self.plan.model.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(
                f"{param} has a token id outside the vocabulary (0 to {size - 1}).", param
            )

    def encode_prompt(self, prompt: Prompt, add_bos: bool) -> list[int]:
        try:
            if isinstance(prompt, str):
                prompt = self.tokenizer.encode(prompt, self.plan.max_context, add_bos)
        except TooLong:
            raise self._too_long("prompt") from None
        return self._fitting(prompt, "prompt")

    def encode_chat(
        self,
        messages: list[Message],
        rendering: Rendering,
        tools: Sequence[ToolSpec] = (),
        must_fit: bool = True,
    ) -> list[int]:
        if self.template is None:
            raise ApiError(
                f"{self.names[0]} has no chat template. Use /v1/completions, or give the server "
                "one in model.chat_template.",
                "messages",
                code="no_chat_template",
            )
        variant = self.template.variant(bool(tools), bool(rendering.documents))
        if tools and variant.flaw:
            raise ApiError(
                f"{self.names[0]} can't be offered tools, because the format of its calls is not "
                f"known from its chat template: {variant.flaw}. Name one in model.reply_format.",
                "tools",
                code="unsupported_parameter",
            )
        variables, ending = _variables(rendering, self.template, variant), _ending(rendering)
        plain = [_plain_message(message, index) for index, message in enumerate(messages)]
        try:
            limit = self.plan.max_context if must_fit else None
            specs = [tool.as_sent() for tool in tools]
            tokens = self.template.encode(plain, variables, limit, specs, ending)
        except TooLong:
            raise self._too_long("messages") from None
        except TemplateRefusal as error:
            message = f"The model's chat template refuses these messages: {str(error)[:500]}"
            raise ApiError(message, "messages") from None
        return self._fitting(tokens, "messages") if must_fit else tokens

    def held_bans(self, request: Request, is_reprinted: bool) -> list[WordBan]:
        """The bans that the Ingress has a part in: of whole words, or all, for a reply that isn't
        printed just as the Decoder's masks read it."""
        held = [phrases for ban, phrases in self._operators_bans if is_reprinted or ban.whole_words]
        if request.ban and (is_reprinted or request.ban.whole_words):
            held.append(compile_ban(request.ban))
        return [
            (phrases, cursor_after(phrases, request.prompt, self.vocabulary)) for phrases in held
        ]

    def _fitting(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError(f"{param} is empty.", param)
        if len(tokens) >= self.plan.max_context:
            raise self._too_long(param, len(tokens))
        self.check_tokens(tokens, param)
        return tokens

    def _too_long(self, param: str, num_tokens: int | None = None) -> ApiError:
        # LiteLLM knows this error by its first words, and LangChain by its code in the message.
        return ApiError(
            f"This model's maximum context length is {self.plan.max_context} tokens, of which the "
            f"reply needs at least one. Your {param} came to {num_tokens or 'more'} tokens "
            "(context_length_exceeded).",
            param,
            code="context_length_exceeded",
        )


def _variables(rendering: Rendering, template: ChatTemplate, variant: Variant) -> dict[str, Any]:
    given, effort = rendering.chat_template_kwargs, rendering.reasoning_effort
    if reserved := sorted(template.reserved_names & given.keys()):
        raise ApiError(f"chat_template_kwargs can't set {reserved[0]}.", "chat_template_kwargs")
    if (of_effort := template.effort_variables(effort, variant) if effort else {}) is None:
        raise ApiError(
            f"reasoning_effort can't be {effort}: this model's chat template has no such setting. "
            "Leave it out, or give the template's own variables in chat_template_kwargs.",
            "reasoning_effort",
            code="unsupported_parameter",
        )
    if rendering.documents and not variant.traits.shows_documents:
        message = (
            "documents is not supported by this model's template. Put their text in a message."
        )
        raise ApiError(message, "documents", code="unsupported_parameter")
    for index, document in enumerate(rendering.documents):
        shown = (
            document.values() if variant.traits.shows_whole_documents else [document.get("text")]
        )
        if not any(isinstance(value, str) for value in shown):
            param = f"documents[{index}]"
            raise ApiError(f"{param} needs a string under the key text.", param)
    documents = {"documents": rendering.documents} if rendering.documents else {}
    return {**of_effort, **given, **documents}


def _ending(rendering: Rendering) -> Ending:
    if not rendering.continue_final_message:
        return "closed" if rendering.add_generation_prompt is False else "new_turn"
    if rendering.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt can't both be true."
        raise ApiError(message, "continue_final_message")
    return "continued"


def _plain_message(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise ApiError(f"{param} is required.", param, code="missing_required_parameter")
    plain = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    plain["content"] = message.content
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call, index) for call in message.tool_calls]
    return plain


def _plain_call(call: ToolCall, index: int) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and clients send them as JSON text."""
    try:
        arguments = json.loads(call.function.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = call.function.arguments
    check_json(arguments, ("messages", index, "tool_calls"))
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _facts_behind_a_reply(plan: Plan) -> str:
    """Batching and threads aren't among them, nor where and when the files were saved."""
    engine = plan.settings.engine
    facts = [
        plan.build.weights,
        plan.model.files.description_digest(),
        plan.chat_template,
        plan.settings.model.reply_format,
        plan.max_context,
        plan.settings.limits.max_output_tokens,
        engine.device,
        engine.gpu_kernels if engine.device == "cuda" else None,
        metadata.version("tokenlift"),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
