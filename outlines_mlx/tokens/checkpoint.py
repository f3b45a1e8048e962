"""What a checkpoint's files say about where text ends and how long it may be."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..options import is_integer

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "model_max_length",
    "context_length",
)
_TEXT_SECTIONS = ("text_config", "language_config", "llm_config", "decoder")
# transformers reports "no limit" as a huge number.
_LONGEST_REAL_CONTEXT = 10**9


def read_configs(network: Any, tokenizer: Any) -> list[Mapping[str, Any]]:
    """The files beside the tokenizer, then the network's own arguments: most trusted first."""
    configs = []
    for name in ("config.json", "generation_config.json"):
        path = Path(tokenizer.name_or_path or "", name)
        if tokenizer.name_or_path and path.is_file():
            try:
                configs.append(json.loads(path.read_text(encoding="utf-8-sig")))
            except ValueError:
                continue  # mlx-lm passes over a damaged file too.
    configs.append(getattr(network, "args", None))
    return [section for config in configs for section in _sections(config)]


def _sections(config: Any) -> Iterator[Mapping[str, Any]]:
    section = config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
    if section:
        for key in _TEXT_SECTIONS:
            yield from _sections(section.get(key))
        yield section


def listed_end_tokens(configs: Iterable[Mapping[str, Any]], tokenizer: Any) -> set[int]:
    found = set(tokenizer.eos_token_ids)
    for config in configs:
        ids = config.get("eos_token_id")
        found.update(filter(is_integer, ids if isinstance(ids, list) else [ids]))
    return found


def named_end_tokens(names: Iterable[int | str], tokenizer: Any, width: int) -> set[int]:
    found = set()
    for name in [names] if isinstance(names, str | int) else names:
        token = tokenizer.backend_tokenizer.token_to_id(name) if isinstance(name, str) else name
        if not (token is not None and is_integer(token) and 0 <= token < width):
            raise ValueError(
                f"end token {name!r} is not one token of this model; to end on text, use stop_at"
            )
        found.add(int(token))
    return found


def listed_context_length(configs: Iterable[Mapping[str, Any]], tokenizer: Any) -> int | None:
    lengths = [config.get(key) for config in configs for key in _CONTEXT_KEYS]
    for length in [*lengths, tokenizer.model_max_length]:
        if length and is_integer(length) and 0 < length < _LONGEST_REAL_CONTEXT:
            return int(length)
    return None
