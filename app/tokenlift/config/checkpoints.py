"""Finds the model and the draft model that the settings name, and checks that they can be used."""

from dataclasses import replace

from tokenlift.config.settings import ModelSettings, Settings
from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.checkpoint.safetensors_files import find_checkpoint
from tokenlift.protocol.errors import SetupError


def find_target(settings: ModelSettings) -> Checkpoint:
    """With its spec in the precision that the settings ask for."""
    found = find_checkpoint(settings.id, settings.revision, settings.trust_remote_code)
    if settings.quantization != "none" and (why := found.spec.why_fallback):
        raise SetupError(
            f"model.quantization is for the native families, and {why}: set it to none."
        )
    weight_dtype = found.spec.weight_dtype if settings.dtype == "auto" else settings.dtype
    spec = replace(found.spec, dtype=settings.dtype, weight_dtype=weight_dtype)
    return replace(found, spec=spec.quantized(settings.quantization))


def find_draft(settings: Settings, target: Checkpoint) -> Checkpoint | None:
    """Its token ids must mean what the target's do."""
    name = settings.speculation.draft_model
    if settings.speculation.method != "draft" or name is None:
        return None
    wanted = _spellings(target)
    try:
        shared = settings.model.model_dump(include={"dtype", "quantization", "trust_remote_code"})
        draft = find_target(ModelSettings(id=name, **shared))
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
    if settings.engine.device == "cpu" and not draft.spec.why_fallback:
        # In int8 it drafts faster, and the target still decides every token.
        return replace(draft, spec=draft.spec.quantized("int8"))
    return draft


def _spellings(checkpoint: Checkpoint) -> dict[int, str]:
    return {token: spelling for spelling, token in checkpoint.load_tokenizer().get_vocab().items()}
