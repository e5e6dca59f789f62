"""/tokenize and /detokenize. Each gives the parts of its JSON, which are made as they are sent."""

import json
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice

from tokenlift.api.dialects.chat import to_conversation
from tokenlift.api.dialects.schemas import DetokenizeBody, TokenizeBody
from tokenlift.api.errors import ApiError
from tokenlift.frontend.prompts import encode_conversation, encode_text
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.request import Tenant
from tokenlift.text.detokenizer import Detokenizer
from tokenlift.text.vocabulary import Vocabulary

_TOKENS_PER_PART = 4096


def tokenize(body: TokenizeBody, model: ServedModel, tenant: Tenant) -> Iterator[str]:
    """The token ids of a prompt, or of a conversation."""
    model.check_name(body.model)
    if body.prompt is not None and body.messages is None:
        tokens = encode_text(body.prompt, model, None, add_bos=body.add_special_tokens is not False)
    elif body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            message = "add_special_tokens is for a prompt: the chat template adds its own."
            raise ApiError(message, "add_special_tokens", code="unsupported_parameter")
        tokens = encode_conversation(to_conversation(body.messages, body), model, must_fit=False)
    else:
        raise ApiError("Give either prompt or messages.", "prompt")
    counts = f'"count":{len(tokens)},"max_model_len":{model.config.max_context}'
    if body.messages and not model.shows_template_to(tenant):
        return iter(["{", counts, "}"])  # the tokens would spell the template out
    return _tokens_json(array("i", (token for token in tokens)), counts)  # lets go of the GIL


def detokenize(body: DetokenizeBody, model: ServedModel, tenant: Tenant) -> Iterator[str]:
    """The text of token ids, with control tokens written out."""
    model.check_name(body.model)
    model.check_tokens(body.tokens, "tokens")
    skipped = model.vocabulary.control_tokens if body.skip_special_tokens else ()
    return _text_json(array("i", (t for t in body.tokens if t not in skipped)), model.vocabulary)


def _tokens_json(tokens: Sequence[int], counts: str) -> Iterator[str]:
    yield '{"tokens":['
    for start in range(0, len(tokens), _TOKENS_PER_PART):
        yield "," * bool(start) + ",".join(map(str, tokens[start : start + _TOKENS_PER_PART]))
    yield f"],{counts}}}"


def _text_json(tokens: Sequence[int], vocabulary: Vocabulary) -> Iterator[str]:
    yield '{"prompt":"'
    pieces, detokenizer = vocabulary.spell_out(tokens), Detokenizer()
    for start in range(0, len(tokens), _TOKENS_PER_PART):
        data = b"".join(islice(pieces, _TOKENS_PER_PART))
        text = detokenizer.push(data, is_last=start + _TOKENS_PER_PART >= len(tokens))
        yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield '"}'
