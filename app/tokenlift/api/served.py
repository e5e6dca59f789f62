"""The served model as clients see it: its names, and its text on the way in."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.errors import ApiError
from tokenlift.api.grammars import Grammars
from tokenlift.api.refusals import Refusals
from tokenlift.api.schemas import Message, Prompt, ToolCall, ToolSpec
from tokenlift.protocol import Request, Tenant
from tokenlift.sizing import Plan
from tokenlift.text.chat import TemplateRefusal, load_template
from tokenlift.text.phrases import WordBan, compile_ban, cursor_after
from tokenlift.text.tokenizer import Tokenizer, TooLong
from tokenlift_kernels import _native


class ServedModel:
    def __init__(self, plan: Plan) -> None:
        settings = plan.settings.model
        self.plan = plan
        self.names = list(dict.fromkeys([plan.served_name, *settings.aliases]))
        self.tokenizer = Tokenizer(plan.model.files.folder(), plan.model.vocab_size)
        self.vocabulary = self.tokenizer.vocabulary
        self.template = load_template(self.tokenizer, plan.chat_template)
        self.refusals = Refusals()
        self.grammars = Grammars()
        self._word_bans = [compile_ban(plan.ban)] if plan.ban and plan.ban.whole_words else []
        self.fingerprint = _fingerprint(plan)
        # Some checkpoints end a turn with a token that only their tokenizer names.
        eos = {*plan.model.eos_tokens, self.tokenizer.pretrained.eos_token_id} - {None}
        self.eos_tokens = {token for token in eos if token < plan.model.vocab_size}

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

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        try:
            if isinstance(prompt, str):
                prompt = self.tokenizer.encode(prompt, self.plan.max_context)
        except TooLong:
            raise self._too_long("prompt") from None
        return self._fitting(prompt, "prompt")

    def encode_chat(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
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
        if reserved := sorted(self.template.reserved_names & variables.keys()):
            raise ApiError(f"chat_template_kwargs can't set {reserved[0]}.", "chat_template_kwargs")
        plain = [_plain_message(message, index) for index, message in enumerate(messages)]
        try:
            limit = self.plan.max_context if must_fit else None
            specs = [_plain_tool(tool) for tool in tools]
            tokens = self.template.encode(plain, variables, limit, specs)
        except TooLong:
            raise self._too_long("messages") from None
        except TemplateRefusal as error:
            message = f"The model's chat template refuses these messages: {str(error)[:500]}"
            raise ApiError(message, "messages") from None
        return self._fitting(tokens, "messages") if must_fit else tokens

    def word_bans(self, request: Request) -> list[WordBan]:
        """The bans that the Ingress has a part in."""
        own = [compile_ban(request.ban)] if request.ban and request.ban.whole_words else []
        return [
            (phrases, cursor_after(phrases, request.prompt, self.vocabulary))
            for phrases in (*self._word_bans, *own)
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


def _plain_message(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise ApiError(f"{param} is required.", param, code="missing_required_parameter")
    plain = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    plain["content"] = message.content or ""
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call, index) for call in message.tool_calls]
    return plain


def _plain_tool(tool: ToolSpec) -> dict[str, Any]:
    """Some templates need the fields that a client may leave out."""
    name, description, given = (
        tool.function.name,
        tool.function.description,
        tool.function.parameters,
    )
    parameters = {"type": "object", "properties": {}, **(given or {})}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _plain_call(call: ToolCall, index: int) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and clients send them as JSON text."""
    try:
        arguments = json.loads(call.function.arguments)
    except (ValueError, RecursionError):
        arguments = call.function.arguments
    check_json(arguments, ("messages", index, "tool_calls"))
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _fingerprint(plan: Plan) -> str:
    """Covers all that can change a seeded reply. Batching and threads can't."""
    files = plan.model.files
    stats = {file.name: file.stat() for file in files.folder().iterdir() if file.is_file()}
    facts = [
        files.commit or sorted((name, s.st_size, s.st_mtime_ns) for name, s in stats.items()),
        plan.model.dtype,
        plan.model.quantization,
        plan.num_shards,
        plan.chat_template,
        plan.ban,
        plan.max_context,
        plan.settings.limits.max_output_tokens,
        metadata.version("tokenlift"),
        _native.instruction_sets()[0],
    ]
    digest = hashlib.sha256(repr(facts).encode() + Path(_native.__file__).read_bytes())
    return f"fp_{digest.hexdigest()[:12]}"
