"""For the calls of Outlines, which return the text alone: nothing else may be lost unnoticed."""

from collections.abc import Iterator, Mapping
from typing import Any

from .errors import TruncationWarning, warn
from .options import Options
from .results import Completion
from .results.truncation import why_cut_short
from .running import TokenStream


def refuse_tools(options: Mapping[str, object]) -> None:
    if options.get("tools"):
        raise TypeError("this call returns the answer alone, and would lose calls; use complete")


def stream_text(stream: TokenStream, options: Mapping[str, Any]) -> Iterator[str]:
    yield from (token.text for token in stream if token.text)
    assert stream.completion is not None
    text_of(stream.completion, options)


def text_of(completion: Completion, options: Mapping[str, Any], row: str = "") -> str:
    """Warns if it was cut short, unless it is free text that has the caller's own `max_tokens`."""
    count, limit = completion.usage.completion_tokens, options.get("max_tokens")
    is_as_asked = options.get("on_limit") == "close" or (limit is not None and count >= limit)
    if completion.truncated:
        warn(f"{row}{why_cut_short(completion.tokens)}; it is not valid", TruncationWarning)
    elif completion.finish_reason == "length" and not is_as_asked:
        warn(
            f"{row}the text was cut short after {count:,} tokens, by the end of the context or "
            f"by max_tokens, which is {limit or Options.max_tokens:,}",
            TruncationWarning,
        )
    return completion.text
