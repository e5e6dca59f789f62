"""The tokenizer, the chat templates and the stop tokens in a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenlift.models.checkpoint.config_json import Unservable

_Metadata = Mapping[str, Any]
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# How a byte-level vocabulary's text is split into words, by `tokenizer.ggml.pre`. transformers has
# the patterns of most others.
_LIKE_GPT2 = ("gpt-2", "phi-2", "olmo", "mpt", "granite-docling")
_SINGLE_DIGITS = ("smollm", "refact", "starcoder", "command-r")  # and then like GPT-2
_SAME_SPLIT = {"glm4": "llama3", "chatglm-bpe": "llama3", "pixtral": "tekken"}
# DeepSeek's Llamas split by several patterns in turn. One has the cased letters of most scripts.
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff"
    r"\uab30-\uab6f\x{10570}-\x{105bf}\x{16e40}-\x{1dfff}]]"
)
_MARKS = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_SEVERAL_SPLITS = {
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
    "deepseek-llm": [r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_MARKS}+", r"\s+$", _CJK, r"\p{N}+"],
}
# In these, a word that is one token is never built up by merges.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral", "glm4", "gpt-4o")
_ADDS_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")  # unless it is said
# A file names one end of text, where the model's generation config may have had several.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|return|>", "<|call|>"),
}
_OWN_ENDS = {
    "gemma4": {"<|tool_response>"},
    "glm4moe": {"<|user|>", "<|observation|>"},
    "phi3": {"<|end|>"},
}


def end_tokens(metadata: _Metadata) -> set[int]:
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    spellings = _ENDS | _OWN_ENDS.get(metadata["general.architecture"], set())
    found = {
        i for i, (one, kind) in enumerate(_tokens(metadata)) if one in spellings and _is_added(kind)
    }
    return found | {token for token in named if token is not None}


def build_tokenizer(metadata: _Metadata) -> Any:
    """transformers' tokenizer, which splits text as llama.cpp does."""
    import transformers

    tokens, kind = _tokens(metadata), metadata.get("tokenizer.ggml.model")
    if kind == "gpt2":
        backend = _byte_level(metadata, [spelling for spelling, _ in tokens])
    elif kind in ("llama", "gemma4"):
        backend = _sentencepiece(metadata, [spelling for spelling, _ in tokens])
    else:
        raise Unservable(f"its tokenizer is of the kind {kind}")
    # Phi-3's markers take the spaces after them. Its files don't say so.
    strips = kind == "llama" and metadata["general.architecture"] == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                spelling,
                special=own != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and spelling not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, (spelling, own) in enumerate(tokens)
            if _is_added(own) and backend.token_to_id(spelling) == token
        ]
    )
    ids = {name: metadata.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    tokenizer: Any = transformers.TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        chat_template=_templates(metadata),
        **{name: tokens[token][0] for name, token in ids.items() if token is not None},
    )
    adds_bos = kind != "gpt2" or metadata.get("tokenizer.ggml.pre") in _ADDS_BOS
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", adds_bos)
    tokenizer.add_bos_token = adds_bos or kind == "gemma4"  # its first files wrongly say no
    return tokenizer


def _tokens(metadata: _Metadata) -> list[tuple[str, int]]:
    """Each spelling and its type, without those that pad the vocabulary to the model's size."""
    spellings = metadata.get("tokenizer.ggml.tokens", [])
    kinds = metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(spellings)
    # Some conversions have left an end of turn as ordinary text.
    tokens = [
        (one, TokenType.CONTROL if one in _ENDS else kind)
        for one, kind in zip(spellings, kinds, strict=False)
    ]
    while (
        tokens and tokens[-1][1] != TokenType.NORMAL and tokens[-1][0] == f"[PAD{len(tokens) - 1}]"
    ):
        tokens.pop()
    return tokens


def _is_added(kind: int) -> bool:
    return kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def _byte_level(metadata: _Metadata, spellings: list[str]) -> Tokenizer:
    """transformers' own would drop markers that aren't ASCII, and guess at an unknown split."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    pre = str(metadata.get("tokenizer.ggml.pre", "missing"))
    pattern = GGUF_PRE_TOKENIZER_SPLITS.get(_SAME_SPLIT.get(pre, pre))
    patterns = [pattern] if pattern else _SEVERAL_SPLITS.get(pre, [])
    steps: list[Any] = [pre_tokenizers.Split(Regex(one), behavior="isolated") for one in patterns]
    if pre in _SINGLE_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns))
    if len(steps) == 1 and pre not in _LIKE_GPT2:
        raise Unservable(
            f"its tokenizer splits text in a way that isn't implemented (tokenizer.ggml.pre is "
            f"{pre}). Use a newer conversion of the model, or its safetensors"
        )
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre in _WHOLE_WORDS))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: _Metadata, spellings: list[str]) -> Tokenizer:
    """As in llama.cpp, any space goes before every stretch of text, and not only the first."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import (
        convert_gguf_tokenizer,
        get_merges,
    )

    given = {"tokenizer_type": metadata["tokenizer.ggml.model"], "tokens": spellings}
    for key in ("scores", "merges"):
        if f"tokenizer.ggml.{key}" in metadata:
            given[key] = metadata[f"tokenizer.ggml.{key}"]
    if (architecture := metadata["general.architecture"]).startswith("gemma"):
        of_gemma: Tokenizer = convert_gguf_tokenizer(architecture, given)[0]
        return of_gemma
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = get_merges(given)  # type: ignore[no-untyped-call]
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _templates(metadata: _Metadata) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {k.removeprefix(f"{key}."): v for k, v in metadata.items() if k.startswith(f"{key}.")}
    if not named:
        return metadata.get(key)
    return named | ({"default": metadata[key]} if key in metadata else {})
