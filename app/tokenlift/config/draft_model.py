"""Finds the draft model, and checks that its token ids mean what the target's do."""

from dataclasses import replace

from tokenlift.config.settings import ModelSettings, Settings
from tokenlift.models.spec import ModelSpec, describe_model
from tokenlift.protocol.errors import SetupError
from tokenlift.text.tokenizer import Tokenizer


def describe_draft_model(settings: Settings, target: ModelSpec) -> ModelSpec | None:
    name = settings.speculation.draft_model
    if settings.speculation.method != "draft" or name is None:
        return None
    wanted = _spellings(target)
    try:
        shared = settings.model.model_dump(include={"dtype", "quantization", "trust_remote_code"})
        draft = describe_model(ModelSettings(id=name, **shared))
        found = _spellings(draft)
    except SetupError as error:
        reason = str(error).removeprefix("model.id: ")
        raise SetupError(f"speculation.draft_model: {reason}") from None
    if differing := [i for i in wanted.keys() | found.keys() if wanted.get(i) != found.get(i)]:
        first = min(differing)
        there, here = (repr(one[first]) if first in one else "unused" for one in (found, wanted))
        raise SetupError(
            f"speculation.draft_model: the tokenizer of {name} differs from that of "
            f"{settings.model.id} in {len(differing):,} token(s). Token {first} is {there} in the "
            f"first and {here} in the second. Choose a smaller model of the same family."
        )
    if settings.engine.device == "cpu" and not draft.why_fallback:
        return replace(draft, quantization="int8")  # it guesses faster, and decides no token
    return draft


def _spellings(model: ModelSpec) -> dict[int, str]:
    vocabulary = Tokenizer(model.files.folder(), model.vocab_size).pretrained.get_vocab()
    return {token: spelling for spelling, token in vocabulary.items()}
