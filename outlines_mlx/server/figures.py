"""Likelihoods as JSON, in the shapes that the wire formats share."""

import codecs
from collections.abc import Sequence
from typing import Any

import pydantic_core

from ..results import Alternative, Answer, Completion, Field, Ranking, Token, ToolCall
from ..results.decision import plain
from . import limits
from .learnt import Verdict

Json = dict[str, Any]

# JSON has no infinity. This is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def shown(token: Token | Alternative) -> str:
    """A token on its own. One that is not whole characters is written as OpenAI writes it."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


class Entries:
    """OpenAI's entries for the tokens of a text. Both their texts and their bytes spell it."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: Token) -> Json:
        begun, _ = self._decoder.getstate()
        spelling = token.bytes
        if self._decoder.decode(spelling) != token.text:
            # Part of the token belongs to a stop string, to the prompt or to markup.
            self._decoder.reset()
            spelling = token.text.encode().removeprefix(begun)
        return _entry(token, token.text, spelling)


def end_entry(token: Token | None) -> Json | None:
    return _entry(token, shown(token), token.bytes) if token else None


def _entry(token: Token, text: str, spelling: bytes) -> Json:
    others = [_scores(other, shown(other), other.bytes) for other in token.alternatives]
    return _scores(token, text, spelling) | {"top_logprobs": others}


def _scores(token: Token | Alternative, text: str, spelling: bytes) -> Json:
    return {
        "token": text,
        "logprob": finite(token.logprob),
        "bytes": list(spelling),
        "id": token.id,
        "constrained_logprob": finite(token.constrained_logprob),
    }


def prompt_logprobs(tokens: Sequence[Token], top: int | None) -> Json:
    """vLLM's fields: for each position, the prompt's own token and then the best `top`, by id."""
    if top is None:
        return {}

    def position(token: Token) -> Json:
        ranked: list[tuple[int | None, Token | Alternative]] = [(token.rank, token)]
        ranked += enumerate(token.alternatives[:top], 1)
        listed: Json = {}
        for rank, each in ranked:
            scores = {"logprob": finite(each.logprob), "rank": rank, "decoded_token": shown(each)}
            listed.setdefault(str(each.id), scores)
        return listed

    return {
        "prompt_logprobs": [None if token.logprob is None else position(token) for token in tokens],
        "prompt_token_ids": [token.id for token in tokens],
    }


def verdict(answer: Answer) -> Json:
    """Empty unless the answer is calibrated."""
    if answer.accepted is None:
        return {}
    return {
        "accepted": answer.accepted,
        "reason": answer.reason,
        "plausible": plain(answer.plausible),
    }


def confidences(
    completion: Completion, ranking: Ranking | None, judged: Verdict | None = None
) -> Json:
    """The `ranking` and the `fields` of an answer, or of a call's arguments, where it has them."""
    figures: Json = {}
    if ranking:
        candidates = [
            {"text": each.text, "probability": each.probability, "logprob": finite(each.logprob)}
            for each in ranking
        ]
        figures["ranking"] = {"candidates": candidates, "coverage": ranking.coverage}
    if fields := completion.fields:
        figures["fields"] = {pointer: _field(field) for pointer, field in fields.items()}
    if not judged:
        return figures
    reason = judged.reason
    for pointer, answer in judged.answers.items():
        calibrated = {"value": plain(answer.value), "confidence": answer.confidence}
        if ranking:
            figures["ranking"] |= {"calibrated": calibrated | verdict(answer)}
            # The promise is about the calibrated best, which need not be what was picked.
            if not any(it.value == answer.value and it.text == completion.text for it in ranking):
                reason = reason or "not the calibrated best"
        else:
            figures["fields"][pointer] |= calibrated | verdict(answer)
    return figures | {"accepted": reason is None, "reason": reason}


def call_confidences(call: ToolCall) -> Json:
    return {"probability": call.probability} | confidences(call.completion, call.alternatives)


def arguments_of(call: ToolCall) -> Json:
    """Of a call that was cut short, as much as was written."""
    if not call.completion.truncated:
        return call.arguments
    return pydantic_core.from_json(call.completion.text or "{}", allow_partial="trailing-strings")


def _field(field: Field) -> Json:
    # The values of containers would repeat the document once for each level of it.
    figures = {} if isinstance(field.value, list | dict) else {"value": field.value}
    figures |= {
        "confidence": field.confidence,
        "logprob": finite(field.logprob),
        "min_probability": field.min_probability,
        "min_allowed_mass": field.min_allowed_mass,
    }
    if field._source is not None and type(field.value) in (str, int, float):
        figures["source_spans"] = field.source_spans[: limits.SOURCE_SPANS]
    if field.alternatives:
        figures["alternatives"] = [
            {"value": each.value, "probability": each.probability, "logprob": finite(each.logprob)}
            for each in field.alternatives
        ]
    return figures
