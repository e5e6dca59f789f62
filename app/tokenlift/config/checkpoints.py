"""Finds the model and the draft model that the settings name, and checks that they can be used."""

from dataclasses import replace

from tokenlift.config.settings import ModelSettings, Settings
from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.checkpoint.find import find_checkpoint
from tokenlift.protocol.errors import SetupError


def find_target(settings: ModelSettings, kv_cache_dtype: str = "auto") -> Checkpoint:
    """With its spec in the precision that the settings ask for."""
    found = find_checkpoint(settings.id, settings.revision, settings.trust_remote_code)
    if settings.quantization != "none" and (why := found.spec.why_fallback):
        raise SetupError(
            f"model.quantization is for the native families, and {why}: set it to none."
        )
    if settings.quantization != "none" and (stored := found.spec.stored_quantization):
        raise SetupError(
            f"model.quantization would round the weights of {settings.id} a second time, since "
            f"they are stored in {stored}: set it to none."
        )
    spec = replace(
        found.spec,
        dtype=settings.dtype,
        weight_dtype=found.spec.weight_dtype if settings.dtype == "auto" else settings.dtype,
        has_int8_cache=kv_cache_dtype == "int8",
    )
    return replace(found, spec=spec.quantized(settings.quantization))


def find_draft(settings: Settings, target: Checkpoint) -> Checkpoint | None:
    """Its token ids must mean what the target's do."""
    name = settings.speculation.draft_model
    if settings.speculation.method != "draft" or name is None:
        return None
    wanted = _spellings(target)
    try:
        shared = settings.model.model_dump(include={"dtype", "trust_remote_code"})
        draft = find_target(ModelSettings(id=name, **shared), settings.engine.kv_cache_dtype)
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
    if draft.spec.why_fallback or draft.spec.stored_quantization:
        return draft
    # On a CPU it drafts faster in int8, and the target still decides every token.
    quantization = "int8" if settings.engine.device == "cpu" else settings.model.quantization
    return replace(draft, spec=draft.spec.quantized(quantization))


def _spellings(checkpoint: Checkpoint) -> dict[int, str]:
    return {token: spelling for spelling, token in checkpoint.load_tokenizer().get_vocab().items()}
