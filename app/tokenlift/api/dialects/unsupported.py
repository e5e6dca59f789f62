"""Fields that change a reply on OpenAI, vLLM, SGLang or llama.cpp, and that Tokenlift lacks.

Ignoring one would give a wrong result with no sign, so each is refused unless it asks for nothing.
"""

from typing import NamedTuple

_EMPTY: tuple[object, ...] = (False, "", [], {})  # and so 0


class Unsupported(NamedTuple):
    advice: str
    neutral_values: tuple[object, ...] = _EMPTY


Table = dict[str, Unsupported]


def _each(names: str, advice: str, *neutral_values: object) -> Table:
    return dict.fromkeys(names.split(), Unsupported(advice, neutral_values or _EMPTY))


_STRUCTURE = "Use response_format or structured_outputs, in Chat Completions or Completions."
_FILTERS = "Use temperature, top_p, top_k or min_p."
_PENALTIES = "Use repetition_penalty, presence_penalty or frequency_penalty."
_BUDGET = "Use reasoning_effort or max_tokens."
_IDS = "Use logprobs, or /tokenize."
_REMOVE = "Leave it out."
# llama.cpp's default order, as its manual gives it and as its server reports it.
_USUAL_SAMPLERS = (
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)

GENERATION: Table = {
    **_each("guided_json", _STRUCTURE, ""),
    **_each("guided_regex guided_choice guided_grammar guided_whitespace_pattern", _STRUCTURE),
    **_each("structural_tag grammar_lazy grammar_triggers", _STRUCTURE),
    **_each("typical_p tfs_z", _FILTERS, 1),
    **_each("top_n_sigma adaptive_target", _FILTERS, -1, 0),
    **_each("xtc_probability dynatemp_range mirostat", _FILTERS),
    **_each("samplers", _FILTERS, [], *_USUAL_SAMPLERS),
    **_each("min_keep", _FILTERS, 0, 1),
    **_each("repeat_penalty", _PENALTIES, 1),
    **_each("dry_multiplier repetition_detection no_repeat_ngram_size", _PENALTIES),
    **_each("n_predict max_new_tokens", "Use max_tokens.", -1),
    **_each("t_max_predict_ms", "Use max_tokens.", -1, 0),
    **_each("min_new_tokens", "Use min_tokens."),
    **_each("n_cmpl", "Use n.", 1),
    **_each("stop_regex n_indent", "Use stop."),
    **_each("n_probs post_sampling_probs logprob_token_ids", "Use logprobs."),
    **_each("prompt_logprobs", "Use /v1/completions with echo and logprobs.", None),
    **_each("return_token_ids return_tokens return_tokens_as_token_ids", _IDS),
    **_each("return_prompt_token_ids return_prompt_text", "Use /tokenize and /detokenize."),
    **_each("allowed_token_ids", "Use logit_bias or structured_outputs."),
    **_each("logits_processors custom_logit_processor", "Use logit_bias or bad_words."),
    **_each("truncate_prompt_tokens", "Count with /tokenize, and shorten the prompt.", None),
    **_each("prompt_embeds input_embeds input_ids", "Send token ids to /v1/completions."),
    **_each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", _BUDGET, -1),
    **_each("lora lora_path", "Serve a model with the adapter merged in."),
    **_each("extra_key", "Use cache_salt."),
    **_each("return_hidden_states return_routed_experts response_fields", _REMOVE),
    **_each("watermark watermarking vllm_xargs kv_transfer_params session_params", _REMOVE),
}

_RENDERING: Table = {
    **_each("chat_template", "Render the prompt yourself, and use /v1/completions."),
}

TOKENIZE: Table = {
    **_RENDERING,
    **_each("return_token_strs with_pieces", "Use /detokenize."),
    **_each("add_special", "Use add_special_tokens.", True),
    **_each("parse_special", "Markers stay text only in messages.", True),
}

CHAT: Table = {
    **GENERATION,
    **_RENDERING,
    **_each("functions", "Use tools."),
    **_each("function_call", "Use tool_choice.", "none", "auto"),
    **_each("audio", "Replies are text."),
    **_each("modalities", "Replies are text.", ["text"], []),
    **_each("web_search_options", "Offer a search in tools.", None),
    **_each("verbosity", "Ask for the length in a message, or use max_tokens.", "medium"),
    **_each("reasoning", "Use reasoning_effort.", {}, {"exclude": False}),
    **_each(
        "include_reasoning separate_reasoning stream_reasoning",
        "Thinking comes in reasoning_content, and reasoning_effort: none turns it off.",
        True,
    ),
    **_each("reasoning_format", "Thinking comes in reasoning_content.", "auto", "deepseek"),
    **_each("task", "Use chat_template_kwargs."),
    **_each("echo add_special_tokens", "Use /v1/completions."),
}

_CHAT_ONLY = "Use /v1/chat/completions."
_OF_CHAT: Table = {
    **GENERATION,
    **_RENDERING,
    **_each("n best_of", _CHAT_ONLY, 1),
    **_each("logprobs top_logprobs use_beam_search documents", _CHAT_ONLY),
    **_each("structured_outputs json_schema grammar ebnf regex", _CHAT_ONLY),
    **_each("add_generation_prompt", _CHAT_ONLY, True),
}

RESPONSES: Table = {
    **_OF_CHAT,
    **_each("messages", "Use input."),
    **_each("max_tokens max_completion_tokens", "Use max_output_tokens."),
    **_each("response_format", "Use text.format."),
    **_each("reasoning_effort", "Use reasoning.effort."),
    **_each("continue_final_message", _CHAT_ONLY),
    **_each("background", "Stream the response, or wait for it."),
    **_each("conversation", "Use previous_response_id."),
    **_each("prompt", "Send the text in instructions or input."),
    **_each("context_management", "Shorten the conversation in the client."),
    **_each("moderation", _REMOVE),
}

MESSAGES: Table = {
    **_OF_CHAT,
    **_each("response_format", "Use output_config.format."),
    **_each("reasoning_effort", "Use output_config.effort."),
    **_each("mcp_servers", "Connect to them in the client, and offer their tools in tools."),
    **_each("compaction", "Shorten the conversation in the client."),
    **_each("thread", "Send the whole conversation in messages."),
    **_each("container resumption", _REMOVE),
}

# A client that has mixed up its dialects would lose these from the conversation.
OF_CHAT_MESSAGE: Table = _each("tool_calls tool_call_id", _CHAT_ONLY)

MESSAGE: Table = {
    **_each("audio", "Send text."),
    **_each("function_call", "Use tool_calls."),
    **_each("tools", "Give tools beside messages."),
    **_each("prefix partial", "Use continue_final_message."),
}

TOOL: Table = {
    **_each("defer_loading", "Send the tool when it is needed."),
    **_each("input_schema", "Use parameters."),
}

STRUCTURED_OUTPUTS: Table = {
    **_each("structural_tag", "Use tools or grammar."),
    **_each("whitespace_pattern disable_any_whitespace", "Use grammar."),
    **_each("disable_fallback", _REMOVE, False, True),  # there is none to disable
    **_each("disable_additional_properties", "Set additionalProperties in the schema."),
}
