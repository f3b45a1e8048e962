"""Tokenising a prompt together with what follows it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import PromptError
from ..tokens.vocabulary import Vocabulary, shared_length
from .control import check_text
from .prompts import Prompt

# Merges are local, so only this many of the prompt's last tokens are tokenised again.
_TAIL = 16


class Joined(NamedTuple):
    """`context + path` spells the prompt and a text. A path's first `overlap` bytes are no text."""

    context: list[int]
    paths: list[tuple[int, ...]]
    overlap: int


def join(vocabulary: Vocabulary, prompt: Prompt, texts: Sequence[str]) -> Joined:
    """Tokenise each text with the prompt, and cut all where the first of them departs from it.

    One cut for all makes their likelihoods comparable. If no token of the prompt would be left
    ("note" + "book"), nothing could be conditioned on, so prompt and texts are tokenised apart.
    """
    tail = [] if prompt.text is None else retokenisable_tail(vocabulary, prompt.tokens)
    # Texts that bring a space of their own are taken as they are.
    gap = b"" if any(text[:1].isspace() for text in texts) else prompt.lead.encode()
    lead = vocabulary.decode(tail)
    paths = [_encode_all(vocabulary, lead + gap if text else lead, text) for text in texts]
    shared = min(shared_length(tail, path) for path in paths)
    context = prompt.tokens[: len(prompt.tokens) - len(tail) + shared]
    if not context:
        apart = [tuple(_encode_all(vocabulary, b"", text)) for text in texts]
        return Joined(prompt.tokens, apart, 0)
    overlap = len(vocabulary.decode(tail[shared:]) + gap)
    return Joined(context, [tuple(path[shared:]) for path in paths], overlap)


def retokenisable_tail(vocabulary: Vocabulary, tokens: list[int]) -> list[int]:
    """The longest run of last tokens that is its own canonical tokenisation."""
    for start in range(max(0, len(tokens) - _TAIL), len(tokens)):
        tail = tokens[start:]
        if vocabulary.control.isdisjoint(tail):
            data = vocabulary.decode(tail)
            if not 0x80 <= data[0] < 0xC0 and vocabulary.encode(data) == tail:
                return tail
    return []


def _encode_all(vocabulary: Vocabulary, lead: bytes, text: str) -> list[int]:
    data = lead + check_text(text).encode()
    tokens = vocabulary.encode(data)
    if (spelt := len(vocabulary.decode(tokens))) < len(data):
        raise PromptError(f"no token of this model spells byte {data[spelt]:#04x} in {text[:60]!r}")
    return tokens
