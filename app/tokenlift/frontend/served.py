"""The served model as the frontend knows it: its names, tokenizer, chat template and bans."""

import hashlib
from collections.abc import Collection, Iterable
from importlib import metadata
from typing import Any

from tokenlift.config.resolve import ServerConfig
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.grammars import Grammars
from tokenlift.frontend.refusals import Refusals
from tokenlift.protocol.request import Request, Tenant
from tokenlift.text.chat import load_template
from tokenlift.text.infill import find_infill
from tokenlift.text.phrases import WordBan, compile_ban, cursor_after
from tokenlift.text.reply.format import Call
from tokenlift.text.tokenizer import Tokenizer


class ServedModel:
    def __init__(self, config: ServerConfig) -> None:
        settings = config.settings.model
        self.config = config
        self.names = list(dict.fromkeys([config.served_name, *settings.aliases]))
        self.tokenizer = Tokenizer(config.checkpoint.load_tokenizer(), config.model.vocab_size)
        self.vocabulary = self.tokenizer.vocabulary
        self.template = load_template(
            self.tokenizer,
            config.chat_template,
            config.checkpoint.eos_tokens,
            settings.reply_format,
        )
        self.tokenizer.check_fit(
            config.model.vocab_size, self.template.sample_prompt() if self.template else []
        )
        added = self.vocabulary.added_token_of.items()
        self.added_token_of = {
            one: token for one, token in added if token < config.model.vocab_size
        }
        self.end_of_turn_tokens = self.writable(self.template.end_tokens if self.template else ())
        self.infill = find_infill(self.tokenizer)
        self.end_of_middle_tokens = self.writable(self.infill.end_tokens if self.infill else ())
        self.refusals = Refusals()
        self.grammars = Grammars()
        self._operators_bans = [(config.ban, compile_ban(config.ban))] if config.ban else []
        self._facts = _facts_behind_a_reply(config)
        # Some checkpoints end a turn with a token that only their tokenizer names.
        eos = [*config.checkpoint.eos_tokens, self.tokenizer.pretrained.eos_token_id]
        self.eos_tokens = self.writable(eos)

    def writable(self, tokens: Iterable[int | None]) -> set[int]:
        """Those that the model can write. Its tokenizer may have spare tokens past its logits."""
        size = self.config.model.vocab_size
        return {token for token in tokens if token is not None and token < size}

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
        """The model's id is accepted too. It is never listed, since a served name may hide it."""
        if name and name not in self.names and name != self.config.settings.model.id:
            known = ", ".join(self.names)
            message = f"The model {name[:200]!r} does not exist. This server has: {known}."
            raise RequestError(message, "model", "model_not_found")

    def shows_template_to(self, tenant: Tenant) -> bool:
        """A template from the settings may hold the operator's own instructions."""
        return tenant.is_operator or self.config.chat_template is None

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        size = self.config.model.vocab_size
        if not all(0 <= token < size for token in tokens):  # `min` and `max` would hold the GIL
            message = f"{field} has a token id outside the vocabulary (0 to {size - 1})."
            raise RequestError(message, field)

    def output_bans(self, request: Request, prints_differently: bool) -> list[WordBan]:
        """The bans that the output parser must enforce, because the Decoder's masks can't.

        Those are the bans of whole words. If the reply prints tokens differently from how the masks
        read them, they are all the bans.
        """
        bans = [*self._operators_bans]
        if request.ban and (prints_differently or request.ban.whole_words):
            bans.append((request.ban, compile_ban(request.ban)))
        return [
            (phrases, cursor_after(phrases, request.prompt, self.vocabulary))
            for ban, phrases in bans
            if prints_differently or ban.whole_words
        ]


def _facts_behind_a_reply(config: ServerConfig) -> str:
    """A digest of what can change a seeded reply. Batching, threads and file paths can't."""
    engine = config.settings.engine
    facts = [
        config.build.weights,
        config.checkpoint.description_digest(),
        config.chat_template,
        config.settings.model.reply_format,
        config.max_context,
        config.settings.limits.max_output_tokens,
        engine.device,
        engine.gpu_kernels if engine.device == "cuda" else None,
        metadata.version("tokenlift"),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
