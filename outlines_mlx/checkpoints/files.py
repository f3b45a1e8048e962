"""What the files beside a tokenizer say: where text ends, how long it may be, its chat format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import LoadError
from ..options import is_integer
from .config import TEXT_SECTIONS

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
# transformers reports "no limit" as a huge number.
_LONGEST_REAL_CONTEXT = 10**9


def read_configs(network: Any, tokenizer: Any) -> list[Mapping[str, Any]]:
    """The files beside the tokenizer, then the network's own arguments: most trusted first."""
    files = [read_beside(tokenizer, name) for name in ("config.json", "generation_config.json")]
    return [section for config in files for section in _sections(config)] + own_configs(network)


def own_configs(network: Any) -> list[Mapping[str, Any]]:
    return list(_sections(getattr(network, "args", None)))


def read_beside(tokenizer: Any, name: str) -> dict[str, Any]:
    """A JSON file in the tokenizer's folder. It is empty if there is none."""
    path = Path(tokenizer.name_or_path or "", name)
    if not (tokenizer.name_or_path and path.is_file()):
        return {}
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error


def processor_template(tokenizer: Any) -> str | None:
    """The chat template that was saved with a processor, where a tokenizer does not look."""
    files = ("chat_template.json", "processor_config.json")
    return next(filter(None, (read_beside(tokenizer, f).get("chat_template") for f in files)), None)


def _sections(config: Any) -> Iterator[Mapping[str, Any]]:
    section = config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
    if section:
        for key in TEXT_SECTIONS:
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
