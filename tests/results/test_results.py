"""Results are plain values: they store, reload and show without a model."""

import dataclasses
import datetime
import enum
import json
import math
import pickle
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
from outlines.types import Regex
from schema_helpers import object_of

import outlines_mlx
from outlines_mlx import Completion, Ranking, TruncatedError

SCHEMA = object_of(
    name={"const": "é🦩"},
    kind={"enum": ["a", "b"]},
    n={"type": "integer", "maximum": 9, "minimum": 0},
)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def round_trip(result):
    return outlines_mlx.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False)))


def test_every_kind_of_result_survives_strict_json(model):
    impossible = tiny.toy({"*": {"a": 0.9, "b": 0.0}})
    for result in (
        model.complete("?", SCHEMA, top_logprobs=3, rank_fields=True),
        model.complete("?", max_tokens=30, temperature=2.0, seed=0),
        model.score("a"),
        model.score("abc", end=True),
        model.rank("?", [1, "two", None], top_logprobs=2),
        model.search("?", Regex("[ab]{9}"), k=2),
        impossible.rank("?", ["a", "b"]),
    ):
        assert round_trip(result) == result == pickle.loads(pickle.dumps(result))
    assert round_trip(impossible.score("ab")).logprob == -math.inf


def test_values_and_fields_come_back_as_plain_data(model):
    result = model.complete("?", SCHEMA, rank_fields=True)
    assert (round_trip(result).value, round_trip(result).fields) == (result.value, result.fields)
    time = model.complete("?", datetime.time)
    assert round_trip(time).value == time.value.isoformat()
    with pytest.raises(TruncatedError) as caught:
        _ = round_trip(model.complete("?", SCHEMA, max_tokens=2)).value
    assert pickle.loads(pickle.dumps(caught.value)).completion.truncated


def test_results_stored_in_format_1_open_whole():
    stored = json.loads((FIXTURES / "results_v1.json").read_text(encoding="utf-8"))
    completion, ranking = Completion.from_dict(stored[0]), Ranking.from_dict(stored[1])
    assert completion.value == {"name": "é🦩", "kind": "b"}
    assert b"".join(token.bytes for token in completion.tokens) == completion.text.encode()
    assert completion.fields["/kind"].alternatives.best.probability == pytest.approx(0.75, rel=1e-4)
    assert [(each.value, each.logprob > -9) for each in ranking] == [("b", True), ("z", False)]
    assert [completion.to_dict(), ranking.to_dict()] == stored


STORED = json.loads((FIXTURES / "results_v1_kinds.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("kind", STORED)
def test_every_kind_of_result_that_the_first_release_stored_opens_whole(kind):
    result = outlines_mlx.from_dict(STORED[kind]["stored"])
    assert (repr(result), result.to_dict()) == (STORED[kind]["repr"], STORED[kind]["stored"])
    assert result.to_html().endswith("</html>\n")


SECOND = json.loads((FIXTURES / "results_v1_05f3e33.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("kind", SECOND)
def test_what_the_second_release_stored_opens_whole_and_is_stored_byte_for_byte(kind):
    saved = SECOND[kind]
    result = outlines_mlx.from_dict(saved["stored"])
    assert repr(result) == saved["repr"]
    assert json.dumps(result.to_dict()) == json.dumps(saved["stored"])
    assert result.to_html().endswith("</html>\n")
    for pointer, (confidence, spans, best) in saved.get("fields", {}).items():
        field = (result.tool_calls[0] if result.tool_calls else result).fields[pointer]
        if pointer:  # An object's confidence has since become the product of its members'.
            assert field.confidence == pytest.approx(confidence)
        assert list(map(list, field.source_spans)) == spans
        assert (field.alternatives and field.alternatives.best.text) == best


def test_a_page_shows_the_tool_calls():
    page = Tags(outlines_mlx.from_dict(SECOND["tool calls"]["stored"]).to_html())
    assert all(each in page.text for each in ("get_weather", '{"city": "Paris"}', "89.4%"))


def test_a_class_reloads_only_its_own_kind():
    with pytest.raises(ValueError, match=r"not the to_dict\(\) of a completion"):
        Completion.from_dict(SECOND["ranking"]["stored"])


def test_a_ranking_contains_what_it_can_be_indexed_by(model):
    ranking = model.rank("?", [5, "six", True])
    size = enum.Enum("Size", {"FIVE": 5, "TEN": 10})
    for key in ("5", "six", "True", True, size.FIVE):
        assert key in ranking and ranking[key] in ranking
    assert 5 in ranking and not any(key in ranking for key in ("7", 2, size.TEN, False, None, []))
    with pytest.raises(KeyError):
        ranking["7"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99"),
        ({"type": "other"}, "not the to_dict"),
        ({"tokens": [[1]]}, "damaged"),
    ],
)
def test_a_result_that_cannot_be_read_says_why(model, change, message):
    with pytest.raises(ValueError, match=message):
        outlines_mlx.from_dict(model.score("ab").to_dict() | change)


def test_results_are_frozen_and_their_reprs_short(model):
    result = model.score("word " * 200)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.text = ""
    ranking = model.rank("?", [f"label {index}" for index in range(50)])
    assert all(len(repr(each)) < 200 for each in (result, result.tokens[1], ranking, ranking.best))


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_in_a_page():
    attack = "<img src=x onerror=alert(1)>"
    model = tiny.toy({"*": {attack: 0.9}})
    for result in (
        model.complete("?", max_tokens=2, top_logprobs=2),
        model.complete("?", object_of(**{attack: {"enum": [attack, "b"]}}), top_logprobs=2),
        model.rank("?", [attack, "b"]),
    ):
        page = Tags(result.to_html())
        assert attack in page.text and "img" not in [tag for tag, _ in page.tags]


def test_forced_tokens_are_set_apart_in_a_page(model):
    result = model.complete("?", SCHEMA)
    classes = [attributes.get("class") for _, attributes in Tags(result._repr_html_()).tags]
    assert classes.count("token forced") == sum(token.forced for token in result.tokens) > 0
