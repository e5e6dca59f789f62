"""What a model's generation config says about its replies."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from tokenlift.models.checkpoint.base import GenerationConfig
from tokenlift.protocol.errors import SetupError

# The keys with which transformers changes a reply, and Tokenlift doesn't. Each has its value for
# "off", beside null.
_NOT_HONOURED: dict[str, object] = {
    **dict.fromkeys(["max_new_tokens", "max_time", "forced_bos_token_id", "forced_eos_token_id"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"]),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "top_h"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"], 1),
    **dict.fromkeys(["typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **{key: [] for key in ["sequence_bias", "begin_suppress_tokens", "force_words_ids"]},
    **{key: [] for key in ["forced_decoder_ids", "constraints"]},
    "max_length": 20,  # transformers' own default, which it once saved in every file
}

_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Sampling(BaseModel, allow_inf_nan=False):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: int | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None


class _File(_Sampling):
    do_sample: bool = True
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], Field(min_length=1)]] = []
    stop_strings: str | list[str] = []


def read_generation_config(
    stored: Mapping[str, Any], file_name: str, vocab_size: int, eos_tokens: Collection[int]
) -> GenerationConfig:
    given = {key: value for key, value in stored.items() if value is not None}
    try:
        file = _File.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{file_name}: {first['loc'][0]}: {first['msg']}.") from None
    # As in transformers, a bad word can't be an EOS alone.
    runs = [run for run in file.bad_words_ids if len(run) > 1 or run[0] not in eos_tokens]
    if not all(0 <= token < vocab_size for run in runs for token in run):
        raise SetupError(f"{file_name}: bad_words_ids has an id outside the vocabulary.")
    runs += [[token] for token in file.suppress_tokens if 0 <= token < vocab_size]
    return GenerationConfig(
        file.model_dump(include=set(_Sampling.model_fields), exclude_none=True),
        is_greedy=not file.do_sample,
        banned_tokens=tuple(map(tuple, runs)),
        stop_strings=(stops,) if isinstance(stops := file.stop_strings, str) else tuple(stops),
        ignored_keys=tuple(key for key, off in _NOT_HONOURED.items() if given.get(key, off) != off),
    )
