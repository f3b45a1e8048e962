"""Results as strict JSON, and back. `docs/results.md` describes the format."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from .calls import ToolCall
from .completion import Completion
from .decision import Answer, Decision, plain
from .extraction import ExtractedField, Extraction
from .fields import Fields
from .forms import as_dict, as_value
from .places import Box, Place
from .ranking import Candidate, Ranking, brief
from .tokens import Alternative, Token, Usage

FORMAT_VERSION = 1
# JSON has no infinity. The lowest float32 stands for the log of zero.
_LOG_ZERO = -3.4028234663852886e38

Result = Completion | Ranking | Decision | Answer | Extraction


def to_dict(result: Result) -> dict[str, Any]:
    kind = next(name for name, (holder, *_) in _KINDS.items() if isinstance(result, holder))
    stored = {"version": FORMAT_VERSION, "type": kind, **_KINDS[kind][1](result)}
    made = result.best.completion if isinstance(result, Ranking) and result else result
    if isinstance(made, Completion | Extraction) and made._origin:  # Once, not for each inside.
        stored["origin"] = dict(made._origin)
    return stored


def from_dict(stored: Mapping[str, Any]) -> Result:
    """Reload the `to_dict()` of any kind of result."""
    return _load(tuple(_KINDS), stored)


def _load(kinds: tuple[str, ...], stored: object) -> Any:
    """The result in `stored`, which must be of one of the `kinds`."""
    if not isinstance(stored, Mapping) or (kind := stored.get("type")) not in kinds:
        raise ValueError(
            f"not the to_dict() of a {'result' if kinds[1:] else kinds[0]}: {brief(stored)}; "
            'parse text with json.loads first, and of a job\'s row take the "result"'
        )
    if stored.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"the result has format version {stored.get('version')!r}; "
            f"this release of outlines_mlx reads version {FORMAT_VERSION}"
        )
    try:
        return _KINDS[kind][2](stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the stored {kind} is damaged: {error!r}") from error


def _present(optional: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in optional.items() if value is not None}


def _pack_completion(completion: Completion) -> dict[str, Any]:
    rankings = {key: _pack_ranking(each) for key, each in completion._field_rankings.items()}
    optional = {
        "end": completion.end and _pack_token(completion.end),
        "reasoning": completion.reasoning,
        "stop_string": completion.stop_string,
        "truncated": completion.truncated or None,
        "json": completion._is_json or None,
        "quote": completion._is_quote or None,
        "source": completion._source,
        "field_rankings": rankings or None,
        "discounts": dict(completion._discounts) or None,
        "tool_calls": [_pack_call(call) for call in completion.tool_calls] or None,
        "call_probability": completion.call_probability,
    }
    return {
        "text": completion.text,
        "value": _pack_value(completion),
        "logprob": _pack_log(completion.logprob),
        "finish_reason": completion.finish_reason,
        "usage": _pack_usage(completion.usage),
        "tokens": [_pack_token(token) for token in completion.tokens],
        **_present(optional),
    }


def _unpack_completion(stored: Mapping[str, Any]) -> Completion:
    tokens, offset = [], 0
    for packed in stored["tokens"]:
        tokens.append(_unpack_token(packed, offset))
        offset += len(tokens[-1].text)
    rankings = stored.get("field_rankings", {})
    return Completion(
        text=stored["text"],
        tokens=tuple(tokens),
        end=_unpack_token(stored["end"], offset) if "end" in stored else None,
        finish_reason=stored["finish_reason"],
        usage=Usage(**stored["usage"]),
        reasoning=stored.get("reasoning"),
        stop_string=stored.get("stop_string"),
        truncated=stored.get("truncated", False),
        tool_calls=tuple(map(_unpack_call, stored.get("tool_calls", ()))),
        call_probability=stored.get("call_probability"),
        _value=stored["value"],
        _is_json=stored.get("json", False),
        _is_quote=stored.get("quote", False),
        _source=stored.get("source"),
        _field_rankings={key: _unpack_ranking(each) for key, each in rankings.items()},
        _discounts=stored.get("discounts", {}),
        _origin=stored.get("origin", {}),
    )


def _pack_call(call: ToolCall) -> dict[str, Any]:
    return {
        "id": call.id,
        "name": call.name,
        "completion": _pack_completion(call.completion),
        "alternatives": call.alternatives and _pack_ranking(call.alternatives),
    }


def _unpack_call(stored: Mapping[str, Any]) -> ToolCall:
    alternatives = stored["alternatives"] and _unpack_ranking(stored["alternatives"])
    arguments = _unpack_completion(stored["completion"])
    return ToolCall(stored["id"], stored["name"], arguments, alternatives)


def _pack_ranking(ranking: Ranking) -> dict[str, Any]:
    candidates = [
        {
            "value": _pack_value(each.completion),
            "text": each.text,
            "probability": each.probability,
            "logprob": _pack_log(each.logprob),
            "score": _pack_log(each.score),
            "completion": _pack_completion(each.completion),
        }
        for each in ranking
    ]
    return {"coverage": ranking.coverage, "exact": ranking.exact, "candidates": candidates}


def _unpack_ranking(stored: Mapping[str, Any]) -> Ranking:
    candidates = tuple(
        Candidate(
            each["value"],
            each["text"],
            _unpack_log(each["logprob"]),
            _unpack_log(each["score"]),
            each["probability"],
            _unpack_completion({**each["completion"], "origin": stored.get("origin", {})}),
        )
        for each in stored["candidates"]
    )
    return Ranking(candidates, stored["coverage"], stored["exact"])


def _pack_decision(decision: Decision) -> dict[str, Any]:
    answers = {name: _pack_answer(answer) for name, answer in decision.items()}
    stored = {"answers": answers, "usage": _pack_usage(decision.usage)}
    return stored | _present({"accepted": decision.accepted, "reason": decision.reason})


def _unpack_decision(stored: Mapping[str, Any]) -> Decision:
    answers = {name: _unpack_answer(answer) for name, answer in stored["answers"].items()}
    return Decision(answers, Usage(**stored["usage"]), stored.get("accepted"), stored.get("reason"))


def _pack_answer(answer: Answer) -> dict[str, Any]:
    """Probabilities are pairs, since JSON's keys could not be numbers or booleans."""
    optional = {
        "expected": answer.expected,
        "accepted": answer.accepted,
        "reason": answer.reason,
        "plausible": plain(answer.plausible),
        "origin": dict(answer._origin) or None,
        "part": answer._part or None,
    }
    return {
        "kind": answer.kind,
        "value": plain(answer.value),
        "confidence": answer.confidence,
        "coverage": answer.coverage,
        "probabilities": plain(list(answer.probabilities.items())),
        **_present(optional),
    }


def _unpack_answer(stored: Mapping[str, Any]) -> Answer:
    def option(value: Any) -> Any:
        return () if value == [] else value  # An empty list in a record.

    plausible = tuple(map(option, stored["plausible"])) if "plausible" in stored else None
    shares = {option(value): share for value, share in stored["probabilities"]}
    details = stored.get("accepted"), plausible, stored.get("origin", {}), stored.get("part", "")
    return Answer(stored["kind"], shares, stored["coverage"], *details, stored.get("reason"))


def _pack_extraction(result: Extraction) -> dict[str, Any]:
    return {
        "value": result.fields[""].value,
        "fields": {pointer: _pack_field(field) for pointer, field in result.fields.items()},
        "source": result.source,
        "usage": _pack_usage(result.usage),
        **_present({"accepted": result.accepted, "reason": result.reason}),
    }


def _unpack_extraction(stored: Mapping[str, Any]) -> Extraction:
    fields = Fields({at: _unpack_field(field) for at, field in stored["fields"].items()})
    verdict = stored.get("accepted"), stored.get("reason")
    usage, origin = Usage(**stored["usage"]), stored.get("origin", {})
    return Extraction(fields[""].value, stored["source"], fields, usage, origin, *verdict)


def _pack_field(field: ExtractedField) -> dict[str, Any]:
    optional = {name: getattr(field, name) for name in ("probability", "accepted", "reason")}
    return {
        "value": field.value,
        "confidence": field.confidence,
        "source_spans": plain(field.source_spans),
        "places": [{"page": place.page, "boxes": plain(place.boxes)} for place in field.places],
        "alternatives": plain(field.alternatives),
        **_present(optional),
    }


def _unpack_field(stored: Mapping[str, Any]) -> ExtractedField:
    places = (Place(it["page"], tuple(Box(*box) for box in it["boxes"])) for it in stored["places"])
    return ExtractedField(
        stored["value"],
        stored["confidence"],
        source_spans=tuple(map(tuple, stored["source_spans"])),
        places=tuple(places),
        alternatives=tuple(map(tuple, stored["alternatives"])),
        **{name: stored.get(name) for name in ("probability", "accepted", "reason")},
    )


def _pack_usage(usage: Usage) -> dict[str, int]:
    return {name: getattr(usage, name) for name in Usage.__slots__}


def _pack_token(token: Token) -> list[Any]:
    """A list and no dict, because a result holds many tokens."""
    others = [[*_pack_scored(each), *_hex(each)] for each in token.alternatives]
    figures = token.allowed_mass, token.rank, token.forced
    return [*_pack_scored(token), *figures, others, *_hex(token)]


def _pack_scored(token: Token | Alternative) -> list[Any]:
    return [token.id, token.text, _pack_log(token.logprob), _pack_log(token.constrained_logprob)]


def _unpack_token(packed: list[Any], offset: int) -> Token:
    id_, text, logprob, constrained, mass, rank, forced, others, *spelling = packed
    alternatives = tuple(
        Alternative(other, _unhex(shown, spelt), shown, _unpack_log(raw), _unpack_log(masked))
        for other, shown, raw, masked, *spelt in others
    )
    scores = _unpack_log(logprob), _unpack_log(constrained), mass, rank
    return Token(id_, _unhex(text, spelling), text, offset, *scores, forced, alternatives)


def _hex(token: Token | Alternative) -> list[str]:
    return [] if token.bytes == token.text.encode() else [token.bytes.hex()]


def _unhex(text: str, spelling: list[str]) -> bytes:
    return bytes.fromhex(spelling[0]) if spelling else text.encode()


def _pack_log(number: float | None) -> float | None:
    if number is None or math.isnan(number):
        return None
    return min(max(number, _LOG_ZERO), -_LOG_ZERO)


def _unpack_log(number: Any) -> Any:
    return -math.inf if number == _LOG_ZERO else number


def _pack_value(completion: Completion) -> Any:
    """The value as strict JSON data. What JSON cannot hold becomes text."""
    value = completion._value
    if completion._is_json and not completion.truncated:
        value = json.loads(completion.text, strict=False)
    if isinstance(value, str):
        return value
    from pydantic_core import to_json  # Slow to import, and most values are text.

    return json.loads(to_json(value, inf_nan_mode="strings", serialize_unknown=True))


# By the stored `type`: the class, how to pack it, and how to unpack it.
_KINDS: dict[str, tuple[type, Callable[[Any], dict[str, Any]], Callable[[Any], Result]]] = {
    "completion": (Completion, _pack_completion, _unpack_completion),
    "ranking": (Ranking, _pack_ranking, _unpack_ranking),
    "decision": (Decision, _pack_decision, _unpack_decision),
    "answer": (Answer, _pack_answer, _unpack_answer),
    "extraction": (Extraction, _pack_extraction, _unpack_extraction),
}
for _kind, (_holder, *_) in _KINDS.items():
    as_dict.register(_holder, to_dict)
    as_value.register(_holder, functools.partial(_load, (_kind,)))
