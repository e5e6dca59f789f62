"""What a client asks for, whichever API it speaks. The defaults ask for nothing special."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenlift.protocol.request import Ban
from tokenlift.text.chat import Ending

MAX_TOP_LOGPROBS = 20
_FEW_CHOICES = 8

Prompt = str | list[int]


@dataclass(frozen=True)
class Prompts:
    """Texts or token ids to continue as they are, each with its own choices."""

    items: Sequence[Prompt]
    adds_bos: bool = True
    echo: bool = False  # each choice starts with its prompt, and with the prompt's logprobs
    suffix: str = ""  # the reply fills in the text between the one prompt and this


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Any  # parsed from JSON, or the text itself if that isn't JSON


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None  # only an assistant's message may have none
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


class ToolDefinition(NamedTuple):
    name: str
    parameters: dict[str, Any] | None
    is_strict: bool
    # What the chat template is given. It prints this whole, so the order of the keys matters.
    template_spec: dict[str, Any]
    is_listed: bool = True  # if not, one of the messages describes it and the template doesn't


class ReasoningEffort(NamedTuple):
    level: str  # one of OpenAI's, from none to max
    field: str  # the client's name for it, which errors quote
    is_optional: bool = False  # a template that has no such setting goes without it


@dataclass(frozen=True)
class Conversation:
    """All that the chat template turns into a prompt."""

    messages: Sequence[Message]
    tools: Sequence[ToolDefinition] = ()
    documents: Sequence[dict[str, Any]] = ()
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    ending: Ending = "new_turn"
    messages_field: str = "messages"  # the client's name for them, which errors quote


@dataclass(frozen=True)
class ToolChoice:
    is_required: bool = False
    is_parallel: bool = True
    # Only these may be called. The prompt still shows every tool, so it stays in the prefix cache.
    allowed: Sequence[str] | None = None

    @classmethod
    def one_call_of(cls, name: str) -> "ToolChoice":
        return cls(is_required=True, is_parallel=False, allowed=[name])


@dataclass(frozen=True)
class SamplingParams:
    """A filter or penalty that is None takes the model's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    disables_penalties: bool = False  # both those above and the model's defaults
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Stops:
    strings: Sequence[str] = ()
    token_ids: Sequence[int] = ()
    ignores_eos: bool = False
    is_kept: bool = False  # the text includes the stop that ended it


class ConstraintSpec(NamedTuple):
    """What the answer must match."""

    kind: Literal["json", "regex", "grammar", "choice"]
    value: Any  # a JSON schema as a dict, the text of a regex or grammar, or a list of strings
    field: str  # the client's name for it, which errors quote


class BeamSearch(NamedTuple):
    width: int | None = None  # by default, the number of choices
    length_penalty: float = 1.0


@dataclass(frozen=True)
class GenerationRequest:
    input: Prompts | Conversation
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None  # None for the server's limit; 0 only echoes or scores a prompt
    min_tokens: int = 0
    sampling: SamplingParams = SamplingParams()
    stops: Stops = Stops()
    constraint: ConstraintSpec | None = None
    tool_choice: ToolChoice = ToolChoice()
    ban: Ban | None = None
    beam_search: BeamSearch | None = None
    num_logprobs: int | None = None  # alternatives to report beside each token's own logprob
    skips_special_tokens: bool | None = None  # None prints only those that structure a reply
    cache_salt: str = ""
    is_streamed: bool = False  # the client needs tokens as they come, which beam search can't give
    wants_notices: bool = False
    wants_running_usage: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the time to prepare it depends only on the length of its text."""
        given = self.input
        num_choices = self.n * (len(given.items) if isinstance(given, Prompts) else 1)
        has_tools = isinstance(given, Conversation) and given.tools
        return num_choices <= _FEW_CHOICES and not (has_tools or self.constraint or self.ban)
