"""The fields of vLLM, llama.cpp, Ollama and mlx-lm, which their clients send here too."""

from typing import Any

# A limit that only the context ends.
_UNLIMITED = 10_000_000

# These ask for nothing at the value given, and are refused at any other.
IDLE: dict[str, object] = {
    "bad_words": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "early_stopping": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_keep": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "n_probs": 0,
    "options": {},
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stop_token_ids": [],
    "tfs_z": 1,
    "think": False,
    "top_a": 0,
    "top_n_sigma": -1,
    "typical_p": 1,
    "use_beam_search": False,
    "xtc_probability": 0,
}
# These steer caches, drafts and reports, or tune a sampler that `IDLE` keeps off.
_WITHOUT_EFFECT = {
    *("cache_prompt", "guided_decoding_backend", "id_slot", "keep_alive", "n_keep", "priority"),
    *("draft_model", "num_draft_tokens", "request_id", "return_progress", "timings_per_token"),
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
}
_OUR_NAMES = {
    "grammar": "guided_grammar",
    "json_schema": "guided_json",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
# How far back a penalty looks, which matters only if that penalty is on.
_WINDOWS = {
    "frequency_context_size": ("frequency_penalty", 0),
    "presence_context_size": ("presence_penalty", 0),
    "repeat_last_n": ("repetition_penalty", 1),
    "repetition_context_size": ("repetition_penalty", 1),
}
# What to use in place of a field that is refused.
INSTEAD = {
    "bad_words": "logit_bias",
    "dry_multiplier": "repetition_penalty",
    "format": "response_format",
    "function_call": "tool_choice",
    "functions": "tools",
    "max_new_tokens": "max_tokens",
    "min_tokens": "ignore_eos with max_tokens, or a regex in structured_outputs",
    "n_probs": "logprobs",
    "num_predict": "max_tokens",
    "options": "temperature, max_tokens and the like at the top level",
    "stop_token_ids": "stop",
    "think": "reasoning_effort",
    **dict.fromkeys(["mirostat", "tfs_z", "top_a", "top_n_sigma", "typical_p"], "top_p or min_p"),
    **{name: f"{it} alone, which counts all that is written" for name, (it, _) in _WINDOWS.items()},
}


def in_our_words(given: dict[str, Any]) -> dict[str, Any]:
    """A request's fields under our names, without those that cannot change its result."""
    fields = {k: it for k, it in given.items() if it is not None and k not in _WITHOUT_EFFECT}
    if fields.get("grammar") == "":  # llama.cpp's way to have none.
        del fields["grammar"]
    for theirs in _OUR_NAMES.keys() & fields:
        value = fields.pop(theirs)
        if fields.setdefault(_OUR_NAMES[theirs], value) != value:
            raise ValueError(f"{theirs} and {_OUR_NAMES[theirs]} differ")
    for window, (penalty, off) in _WINDOWS.items():
        if fields.get(penalty, off) == off:
            fields.pop(window, None)
    if fields.get("max_tokens") == -1:
        fields["max_tokens"] = _UNLIMITED
    match fields.get("response_format"):
        case {"type": "json_object", "schema": schema, **rest} if not rest:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fields
