"""What made a result: those of its task's settings that decide its probabilities."""

import base64
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .options import OPTIONS
from .results.decision import LAYOUT, digest
from .tokens.vocabulary import shared_length

Settings = dict[str, Any]

# An origin with this key names every setting that is not at its default. Others name only some.
COMPLETE = "settings"
# A result shows these itself, and its choices may be its row's own.
_SHOWN = ("task", "choice")
_ANNOTATIONS = {"$schema", "$comment", "title", "description", "default", "examples"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LONGEST_WORD = 16
# A result has a short hash of each word of its prompt. A calibration has the counts and the digests
# of the words with which all its prompts began and ended, and so nothing of any one row.
PROMPT, SHARED_WORDS = "prompt", "shared words"
_WORDS_AT_EACH_END = 1024
# A digest of all the prompt's tokens, by which a calibration knows the rows that repeat.
INPUT = "input digest"
# The scores that prior="batch" came to. They differ from batch to batch.
BATCH_PRIOR = "prior of the batch"
OF_A_ROW = (PROMPT, INPUT, BATCH_PRIOR)
# The fields of a `Wording` that are no words. Whatever is stored without one of them had it off.
LAYOUT_FIELDS = ("question_first", "abridged")


def origin_from(settings: Mapping[str, Any]) -> Settings:
    """Numbers and words stay as they are, so that they can be applied again. Texts are digested."""
    origin: Settings = {COMPLETE: 1}
    for name, value in settings.items():
        if name in _SHOWN or (name in OPTIONS and OPTIONS[name].affects != "odds"):
            continue
        is_word = isinstance(value, str) and len(value) <= _LONGEST_WORD
        is_plain = is_word or isinstance(value, int | float) or name in ("prior", "logit_bias")
        origin[name] = (
            value if is_plain else digest(_rules_of(value) if name == "schema" else value)
        )
    return origin


def difference(made_with: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The name of the first setting that both speak of, and that is not the same."""
    names = [name for name in made_with if name in now]
    names += [LAYOUT + it.removeprefix("question") for it in names if it.startswith("question")]
    if COMPLETE in now:  # Of the options, the flags of version 1 tell this one alone.
        names += made_with.keys() & {"rank_fields"}
    if COMPLETE in made_with and COMPLETE in now:
        # The command line adds a few of its flags, of which no result knows.
        names += [
            name for name in sorted(made_with.keys() ^ now.keys()) if not name.startswith("--")
        ]
    for name in names:
        if name not in (*OF_A_ROW, SHARED_WORDS) and not _is_same(
            made_with.get(name), now.get(name)
        ):
            return name
    before, after, _ = made_with.get(SHARED_WORDS, (0, 0, ""))
    # One word may as well be part of the texts, as in "Order 17".
    return PROMPT if before + after > 1 and lacks_shared_words(made_with, now) else None


def lacks_shared_words(made_with: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if not (SHARED_WORDS in made_with and PROMPT in now):
        return False
    before, after, _ = shared = made_with[SHARED_WORDS]
    return _ends(_hashes(now[PROMPT]), before, after) != shared


def options_in(origin: Mapping[str, Any]) -> Settings:
    """The options that give results of this origin again, as far as it has them undigested."""
    options = {
        name: value
        for name, value in origin.items()
        if name in OPTIONS and OPTIONS[name].rule.is_legal(value) and value != "batch"
    }
    if re.fullmatch("[0-9a-f]{12}", str(options.get("prior"))):  # A digest, and no prompt.
        del options["prior"]
    if isinstance(biases := origin.get("logit_bias"), dict):
        options["logit_bias"] = {int(token): float(bias) for token, bias in biases.items()}
    return options


def layout_entry(**fields: bool) -> dict[str, str]:
    """For a question's origin: those of the `LAYOUT_FIELDS` that are on."""
    layout = " ".join(name for name in LAYOUT_FIELDS if fields[name])
    return {LAYOUT: layout} if layout else {}


def layout_in(origin: Mapping[str, Any]) -> Settings:
    """The fields of a `Wording` that put the questions of this origin in the same way again."""
    used = " ".join(it for name, it in origin.items() if name.startswith(LAYOUT)).split()
    return {name: name in used for name in LAYOUT_FIELDS}


def remedy(name: str, made_with: Mapping[str, Any]) -> str:
    """How to undo this `difference`, where a caller cannot know: it lies in a default."""
    if not name.startswith(LAYOUT):
        return ""
    fields = ", ".join(f"{field}={is_on}" for field, is_on in layout_in(made_with).items())
    return f"; decide with wording=Wording({fields})"


def of_row(tokens: list[int], content: str | None = None) -> Settings:
    """What a result's origin says of its own prompt. Pictures all have the same token ids."""
    origin = {INPUT: digest(tokens)} if set(map(type, tokens)) <= {int} else {}
    return origin if content is None else origin | {PROMPT: _word_hashes(content)}


def _word_hashes(prompt: str) -> str:
    words = re.findall(r"\w+", prompt)
    del words[_WORDS_AT_EACH_END:-_WORDS_AT_EACH_END]
    hashes = np.array([zlib.crc32(word.encode()) & 0xFFFF for word in words], "<u2")
    return base64.b64encode(hashes.tobytes()).decode()


class SharedOrigin:
    """What the origins of a calibration's results have in common."""

    def __init__(self) -> None:
        self._settings: Settings = {}
        self._start: list[int] | None = None
        self._end: list[int] = []  # Backwards.

    def add(self, origin: Mapping[str, Any]) -> str | None:
        """Returns the name of a setting that differs from those of the origins before."""
        other = difference(self._settings, origin)
        self._settings |= {name: value for name, value in origin.items() if name not in OF_A_ROW}
        hashes = _hashes(origin.get(PROMPT, ""))
        if self._start is None:
            self._start, self._end = hashes, hashes[::-1]
        self._start = self._start[: shared_length(self._start, hashes)]
        self._end = self._end[: shared_length(self._end, hashes[::-1])]
        return other

    @property
    def made_with(self) -> Settings:
        start, end = self._start or [], self._end[::-1]
        shared = {SHARED_WORDS: _ends(start + end, len(start), len(end))} if start or end else {}
        return self._settings | shared


def _hashes(packed: str) -> list[int]:
    return np.frombuffer(base64.b64decode(packed), "<u2").tolist()


def _ends(hashes: list[int], before: int, after: int) -> list[Any]:
    return [before, after, digest([hashes[:before], hashes[len(hashes) - after :]])]


def _is_same(first: object, second: object) -> bool:
    """A prior that is estimated again differs by rounding."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, str) and isinstance(second, dict):  # It was kept as a digest.
        return first == digest(second)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, abs_tol=1e-3)
    return first == second


def _rules_of(schema: Any) -> Any:
    """A schema without what changes no mask, which clients add and drop as they send it."""
    if isinstance(schema, list):
        return list(map(_rules_of, schema))
    if not isinstance(schema, dict):
        return schema
    rules = {}
    for key, value in sorted(schema.items()):
        if key in _BY_NAME and isinstance(value, dict):
            rules[key] = {name: _rules_of(each) for name, each in value.items()}
        elif key not in _ANNOTATIONS and (key, value) != ("additionalProperties", False):
            rules[key] = value if key in ("enum", "const") else _rules_of(value)
    return rules
