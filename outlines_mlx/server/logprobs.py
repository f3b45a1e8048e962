"""Tokens and rankings in the shapes that OpenAI and vLLM give them."""

import codecs
from collections.abc import Sequence
from typing import Any

from ..results import Alternative, Ranking, Token

Json = dict[str, Any]

# JSON has no infinity. This is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def _shown(token: Token | Alternative) -> str:
    """A token on its own. One that is not whole characters is written as OpenAI writes it."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


class ChatEntries:
    """The entries of one choice, in order. Both their texts and their bytes spell its content."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, token: Token) -> Json:
        begun, _ = self._decoder.getstate()
        spelling = token.bytes
        if self._decoder.decode(spelling) != token.text:
            # Part of the token belongs to a stop string, or to the prompt.
            self._decoder.reset()
            spelling = token.text.encode().removeprefix(begun)
        return _entry(token, token.text, spelling)


def end_entry(token: Token | None) -> Json | None:
    return _entry(token, _shown(token), token.bytes) if token else None


def _entry(token: Token, text: str, spelling: bytes) -> Json:
    others = [_scores(other, _shown(other), other.bytes) for other in token.alternatives]
    return _scores(token, text, spelling) | {"top_logprobs": others}


def _scores(token: Token | Alternative, text: str, spelling: bytes) -> Json:
    return {
        "token": text,
        "logprob": _finite(token.logprob),
        "bytes": list(spelling),
        "id": token.id,
        "constrained_logprob": _finite(token.constrained_logprob),
    }


def legacy_logprobs(tokens: Sequence[Token], start: int, top: int) -> Json:
    """The columns of `/v1/completions`, for tokens whose text begins at character `start`."""
    offsets = []
    for token in tokens:
        offsets.append(start)
        start += len(token.text)
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [_legacy_top(token, top) for token in tokens],
        "text_offset": offsets,
        "token_ids": [token.id for token in tokens],
        "constrained_logprobs": [_finite(token.constrained_logprob) for token in tokens],
    }


def _legacy_top(token: Token, top: int) -> dict[str, float | None] | None:
    """The best `top` and the token itself, which is under the text that it has in `tokens`."""
    if token.logprob is None:
        return None
    listed: dict[str, float | None] = {}
    for other in token.alternatives[:top]:
        key = token.text if other.id == token.id else _shown(other)
        if other.id != token.id and (key == token.text or key in listed):
            key = f"token_id:{other.id}"  # Two ids can have one spelling.
        listed[key] = _finite(other.logprob)
    return listed | {token.text: _finite(token.logprob)}


def prompt_logprobs(tokens: Sequence[Token], top: int) -> Json:
    """vLLM's fields: for each position, the prompt's own token and then the best `top`, by id."""

    def position(token: Token) -> Json:
        ranked: list[tuple[int | None, Token | Alternative]] = [(token.rank, token)]
        ranked += enumerate(token.alternatives[:top], 1)
        listed: Json = {}
        for rank, each in ranked:
            scores = {"logprob": _finite(each.logprob), "rank": rank, "decoded_token": _shown(each)}
            listed.setdefault(str(each.id), scores)
        return listed

    return {
        "prompt_logprobs": [None if token.logprob is None else position(token) for token in tokens],
        "prompt_token_ids": [token.id for token in tokens],
    }


def ranking_of(ranking: Ranking) -> Json:
    candidates = [
        {"text": each.text, "probability": each.probability, "logprob": _finite(each.logprob)}
        for each in ranking
    ]
    return {"candidates": candidates, "coverage": ranking.coverage}
