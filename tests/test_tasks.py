"""Tasks: their settings, and that a new one needs no change to any driver."""

import asyncio
import enum
import json
import runpy
from pathlib import Path
from typing import Literal

import pydantic
import pytest
import tiny
from outlines.types import CFG, Regex
from pytest import approx

import outlines_mlx
from outlines_mlx.origins import difference
from outlines_mlx.questions import Choice
from outlines_mlx.running import arun, run
from outlines_mlx.tasks import Decide, Generate, Rank, Score, Search

Sentiment = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "task.py"))["Sentiment"]


class Size(enum.Enum):
    BIG = "big"
    SMALL = "small"


class Pet(pydantic.BaseModel):
    title: str = pydantic.Field(description="What it is called")
    kind: Literal["cat", "dog"]


@pytest.mark.filterwarnings("ignore:.*nothing is accepted")
def test_a_new_task_reaches_batches_asyncio_and_calibration(model):
    task, texts = Sentiment(model), [f"{'fox ' * number}dog" for number in range(12)]
    rankings = list(run(task, texts))
    assert asyncio.run(arun(task, texts[3])).probabilities == approx(
        rankings[3].probabilities, abs=1e-4
    )
    calibration = outlines_mlx.calibrate(rankings, [" positive", " negative"] * 6)
    assert calibration.apply(rankings[0]).accepted is not None
    with pytest.raises(ValueError, match="another wording"):
        calibration.apply(model.rank("dog", [" positive", " negative"], end=False))


def test_settings_are_json_and_tell_tasks_apart(model):
    tasks = [
        Generate(model),
        Generate(model, temperature=0.5),
        Generate(model, max_tokens=3),
        Generate(model, logit_bias={5: float("-inf")}),
        Generate(model, tools=[Pet]),
        Generate(model, chat=False),
        Generate(model, Pet),
        Generate(model, Pet, rank_fields=False),
        Generate(model, list[Pet]),
        Generate(model, model.compile(Pet, whitespace_pattern="")),
        Generate(model, Regex("a+")),
        Generate(model, CFG('start: "a"')),
        Generate(tiny.model(seed=1)),
        Rank(model, Size),
        Rank(model, Size, prior={Size.BIG: -1.0, Size.SMALL: 0.0}),
        Rank(model, Size, prior="N/A"),
        Search(model, int, 2),
        Score(model),
        Decide(model, {"size": Choice("How big?", Size)}),
    ]
    assert len({json.dumps(task.settings, allow_nan=False) for task in tasks}) == len(tasks)


def test_what_changes_no_result_is_no_setting(model):
    idle = {"chat": True, "temperature": 0, "fast_forward": False, "rank_fields": True}
    assert Generate(model, Pet, **idle).settings == Generate(model, Pet).settings


def test_an_origin_has_only_what_decides_the_odds(model):
    origin, schema = Generate(model, Pet).origin, Pet.model_json_schema()
    as_sent = {**schema, "additionalProperties": False, "title": "Other"}
    assert difference(origin, Generate(model, as_sent, max_tokens=9, seed=1).origin) is None
    assert difference(origin, Generate(model, Pet, temperature=1).origin) == "temperature"
    schema["properties"]["title"]["maxLength"] = 3
    assert difference(origin, Generate(model, schema).origin) == "schema"


def test_a_content_free_prior_is_scored_once_for_all_rows(model):
    task = Rank(model, ["yes", "no"], prior="N/A")
    assert len(task.setup()) == 1
    (ranking,) = run(task, ["Hi"])
    prior = model.estimate_prior(["N/A"], ["yes", "no"])
    expected = approx(model.rank("Hi", ["yes", "no"], prior=prior).probabilities, abs=1e-4)
    assert not task.setup() and ranking.probabilities == expected
    assert asyncio.run(model.arank("Hi", ["yes", "no"], prior="N/A")).probabilities == expected
    assert model.rank_batch(["Hi"], [["yes", "no"]], prior="N/A")[0].probabilities == expected
