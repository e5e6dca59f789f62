"""Turns a prompt or a conversation into token ids that fit the model's context."""

from typing import Any

from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.request import Conversation, Message, Prompt, Prompts
from tokenlift.frontend.served import ServedModel
from tokenlift.text.chat import ChatTemplate, TemplateRefusal, Variant
from tokenlift.text.pieces import Unsplittable
from tokenlift.text.tokenizer import TooLong


def encode_text(text: str, model: ServedModel, max_tokens: int | None, add_bos: bool) -> list[int]:
    try:
        return model.tokenizer.encode(text, max_tokens, add_bos)
    except Unsplittable as error:
        raise RequestError(f"prompt {error}", "prompt") from None


def encode_prompt(prompt: Prompt, given: Prompts, model: ServedModel) -> list[int]:
    """`prompt` is one of `given`'s items."""
    try:
        if isinstance(prompt, str) and given.suffix:
            prompt = _encode_infill(prompt, given, model)
        elif isinstance(prompt, str):
            prompt = encode_text(prompt, model, model.config.max_context, given.adds_bos)
    except TooLong:
        raise _too_long(model, "prompt") from None
    return _checked(prompt, model, "prompt")


def _encode_infill(prefix: str, given: Prompts, model: ServedModel) -> list[int]:
    if model.infill is None:
        raise RequestError(
            f"suffix is not supported by {model.names[0]}: its vocabulary has no markers for "
            "fill-in-the-middle. Leave suffix out, or serve a model that was trained for it.",
            "suffix",
            "unsupported_parameter",
        )
    try:
        return model.infill.encode(prefix, given.suffix, model.config.max_context, given.adds_bos)
    except Unsplittable as error:
        raise RequestError(f"prompt or suffix {error}", "prompt") from None


def encode_conversation(
    conversation: Conversation, model: ServedModel, must_fit: bool = True
) -> list[int]:
    field = conversation.messages_field
    if model.template is None:
        raise RequestError(
            f"{model.names[0]} has no chat template. Use /v1/completions, or give the server "
            "one in model.chat_template.",
            field,
            "no_chat_template",
        )
    variant = model.template.variant(bool(conversation.tools), bool(conversation.documents))
    if conversation.tools and variant.flaw:
        raise RequestError(
            f"{model.names[0]} can't be offered tools, because the format of its calls is not "
            f"known from its chat template: {variant.flaw}. Name one in model.reply_format.",
            "tools",
            "unsupported_parameter",
        )
    variables = _template_variables(conversation, model.template, variant)
    messages = [_template_message(one, index) for index, one in enumerate(conversation.messages)]
    tools = [tool.template_spec for tool in conversation.tools if tool.is_listed]
    limit = model.config.max_context if must_fit else None
    try:
        tokens = model.template.encode(messages, variables, limit, tools, conversation.ending)
    except TooLong:
        raise _too_long(model, field) from None
    except Unsplittable as error:
        raise RequestError(f"A message {error}", field) from None
    except TemplateRefusal as error:
        message = f"The model's chat template refuses these messages: {str(error)[:500]}"
        raise RequestError(message, field) from None
    return _checked(tokens, model, field) if must_fit else tokens


def _checked(tokens: list[int], model: ServedModel, field: str) -> list[int]:
    if not tokens:
        raise RequestError(f"{field} is empty.", field)
    if len(tokens) >= model.config.max_context:
        raise _too_long(model, field, len(tokens))
    model.check_tokens(tokens, field)
    return tokens


def _too_long(model: ServedModel, field: str, num_tokens: int | None = None) -> RequestError:
    # LiteLLM recognizes this error by its first words, and LangChain by the code in its message.
    return RequestError(
        f"This model's maximum context length is {model.config.max_context} tokens, of which the "
        f"reply needs at least one. Your {field} came to {num_tokens or 'more'} tokens "
        "(context_length_exceeded).",
        field,
        "context_length_exceeded",
    )


def _template_variables(
    conversation: Conversation, template: ChatTemplate, variant: Variant
) -> dict[str, Any]:
    given, effort = conversation.template_variables, conversation.reasoning_effort
    if reserved := sorted(template.reserved_names & given.keys()):
        raise RequestError(f"chat_template_kwargs can't set {reserved[0]}.", "chat_template_kwargs")
    of_effort = template.effort_variables(effort.level, variant) if effort else {}
    if effort and of_effort is None and not effort.is_optional:
        raise RequestError(
            f"{effort.field} can't be {effort.level}: this model's chat template has no such "
            "setting. Leave it out, or give the template's own variables in chat_template_kwargs.",
            effort.field,
            "unsupported_parameter",
        )
    variables = {**(of_effort or {}), **given}
    if not (documents := list(conversation.documents)):
        return variables
    _check_documents(documents, variant)
    return {**variables, "documents": documents}


def _check_documents(documents: list[dict[str, Any]], variant: Variant) -> None:
    """Refuses a document that the template would leave out of the prompt without a word."""
    if not variant.traits.shows_documents:
        message = (
            "documents is not supported by this model's template. Put their text in a message."
        )
        raise RequestError(message, "documents", "unsupported_parameter")
    for index, document in enumerate(documents):
        shown = (
            document.values() if variant.traits.shows_whole_documents else [document.get("text")]
        )
        if not any(isinstance(value, str) for value in shown):
            field = f"documents[{index}]"
            raise RequestError(f"{field} needs a string under the key text.", field)


def _template_message(message: Message, index: int) -> dict[str, Any]:
    """The dict that chat templates expect. A template may print it whole, keys in this order."""
    if message.content is None and message.role != "assistant":
        field = f"messages[{index}].content"
        raise RequestError(f"{field} is required.", field, "missing_required_parameter")
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
    given = {key: value for key, value in optional.items() if value is not None}
    plain: dict[str, Any] = {"role": message.role, **given, "content": message.content}
    if message.tool_calls:
        plain["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in message.tool_calls
        ]
    return plain
