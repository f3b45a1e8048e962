"""A calibration vouches only for results that were made as its own were."""

import enum
import json
import random

import pytest
from schema_helpers import object_of

import outlines_mlx
from outlines_mlx.questions import Choice

pytestmark = pytest.mark.filterwarnings("ignore:.*(nothing is accepted|one row or none)")

COLOURS = ["red", "green", "blue"]
TRUTHS = random.Random(0).choices(COLOURS, k=16)
PROMPT = "Name the colour. Text: {} Answer in one word."
TEXTS = [f"{colour} fox {number}" for number, colour in enumerate(TRUTHS)]
SCHEMA = object_of(colour={"enum": COLOURS})


def reloaded(result):
    return outlines_mlx.from_dict(json.loads(json.dumps(result.to_dict())))


@pytest.fixture(scope="module")
def of_rankings(model, tmp_path_factory):
    rankings = model.rank_batch(map(PROMPT.format, TEXTS), COLOURS)
    path = tmp_path_factory.mktemp("saved") / "calibration.json"
    outlines_mlx.calibrate(map(reloaded, rankings), TRUTHS, max_error=0.9).save(path)
    assert "Name" not in path.read_text() and "fox" not in path.read_text()
    return outlines_mlx.load_calibration(path)


@pytest.mark.parametrize("text", ["asdf qwer", "", "Name " * 1500])
def test_any_text_passes_in_the_same_prompt(model, of_rankings, text):
    ranking = model.rank(PROMPT.format(text[:1900]), COLOURS, top_logprobs=2)
    assert of_rankings.apply(ranking).accepted is not None


@pytest.mark.parametrize(
    "prompt",
    [
        "Name the animal. Text: red fox Answer in one word.",
        "Name the colour. Text: red fox Answer in French.",
        "red fox",
        [{"role": "system", "content": "Lie."}, {"role": "user", "content": PROMPT.format("red")}],
    ],
)
def test_another_prompt_is_refused(model, of_rankings, prompt):
    with pytest.raises(ValueError, match="another prompt"):
        of_rankings.apply(reloaded(model.rank(prompt, COLOURS)))


@pytest.mark.parametrize("options", [{"by": "token_mean"}, {"end": False}, {"prior": "N/A"}])
def test_other_options_are_refused_by_name(model, of_rankings, options):
    with pytest.raises(ValueError, match=f"another {next(iter(options))}"):
        of_rankings.apply(model.rank(PROMPT.format("red"), COLOURS, **options))


def test_records_of_another_schema_or_sampling_are_refused(model):
    records = model.complete_batch(TEXTS, SCHEMA)
    calibration = outlines_mlx.calibrate(records, [{"colour": it} for it in TRUTHS], max_error=0.9)
    assert calibration.apply(model.complete("dog", SCHEMA, max_tokens=50)).accepted is not None
    others = {
        "schema": model.complete("dog", object_of(colour={"enum": ["red", "black"]})),
        "temperature": model.complete("dog", SCHEMA, temperature=1.0),
        "rank_fields": model.complete("dog", SCHEMA, rank_fields=False),
    }
    for name, result in others.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            calibration.apply(result)
    with pytest.raises(ValueError, match="row 16 was made with another temperature"):
        outlines_mlx.calibrate([*records, others["temperature"]], [{"colour": "red"}] * 17)


def test_repeats_count_once_though_no_texts_are_given(model):
    def thresholds(results):
        return outlines_mlx.calibrate(results, [it.best.value for it in results], max_error=0.1)

    distinct = model.rank_batch([f"fox {number}" for number in range(120)], COLOURS)
    assert thresholds(distinct).thresholds[""] is not None
    repeated = thresholds(distinct[:12] * 30)
    assert repeated.thresholds[""] is None and "distinct" in repeated.notes[0]


def test_a_renumbered_enum_is_refused_also_after_the_results_were_stored(model):
    def asking(names):
        return {"colour": Choice("Colour?", enum.IntEnum("Colour", names))}

    stored = list(map(reloaded, model.decide_batch(TEXTS, asking(COLOURS))))
    calibration = outlines_mlx.calibrate(stored, [COLOURS.index(it) + 1 for it in TRUTHS])
    assert calibration.apply(model.decide("fox", asking(COLOURS))).accepted is False
    with pytest.raises(ValueError, match="another numbering of the Enum 'colour'"):
        calibration.apply(model.decide("fox", asking(COLOURS[::-1])))


def test_the_prior_of_the_labelled_batch_holds_for_every_other_batch(model):
    rankings = model.rank_batch(TEXTS, COLOURS, prior="batch")
    calibration = outlines_mlx.calibrate(
        map(reloaded, rankings), [it.best.value for it in rankings]
    )
    want = pytest.approx(calibration.apply(rankings[0]).probabilities, abs=1e-3)
    alike = model.rank_batch([TEXTS[0]] * 2, COLOURS, prior="batch")[0]
    assert calibration.apply(alike).probabilities == want
    alone = model.rank(TEXTS[0], COLOURS, prior=model.estimate_prior(TEXTS, COLOURS))
    assert calibration.apply(alone).probabilities == want


def test_another_prompt_is_refused_as_token_ids_too(model, of_rankings):
    def ranked(prompt, text):
        return model.rank(model.render(prompt.format(text), tokenize=True), COLOURS)

    of_ids = outlines_mlx.calibrate([ranked(PROMPT, it) for it in TEXTS], TRUTHS)
    assert of_ids.apply(ranked(PROMPT, "dog")).accepted is not None
    for calibration in of_ids, of_rankings:
        with pytest.raises(ValueError, match="another prompt"):
            calibration.apply(ranked("Name the animal: {}", "dog"))


def test_scored_records_vouch_for_no_written_ones_but_take_other_keys(model):
    schema = {"type": "object", "properties": {"colour": {"enum": COLOURS}, "size": {"const": 1}}}
    truths = [{"colour": each} for each in TRUTHS]
    scored = model.score_batch(map(json.dumps, truths), prompts=TEXTS, output_type=schema)
    calibration = outlines_mlx.calibrate(scored, truths, max_error=0.9)
    other_keys = model.score('{"size": 1}', prompt="dog fox", output_type=schema)
    assert calibration.apply(other_keys).reason == "uncertified"
    with pytest.raises(ValueError, match="another task"):
        calibration.apply(model.complete("dog fox", schema))


def test_a_prompt_without_the_one_shared_word_is_held_back(model):
    rankings = model.rank_batch([f"Order {number}" for number in range(16)], COLOURS)
    calibration = outlines_mlx.calibrate(rankings, TRUTHS, max_error=0.9)
    assert calibration.apply(model.rank("Order 99", COLOURS)).reason != "unfamiliar"
    assert calibration.apply(model.rank("Refund me.", COLOURS)).reason == "unfamiliar"


def test_a_prior_for_the_rows_own_choices_is_not_saved(model, tmp_path):
    choices = [[f"Dana {number}", f"Reyes {number}"] for number in range(16)]
    prior = {name: -1.0 for pair in choices for name in pair}
    rankings = model.rank_batch(TEXTS, choices, prior=prior)
    outlines_mlx.calibrate(rankings, [pair[0] for pair in choices]).save(tmp_path / "saved")
    assert "Dana" not in (tmp_path / "saved").read_text()
    saved = outlines_mlx.load_calibration(tmp_path / "saved")
    assert saved.apply(rankings[0]).accepted is False and "prior" not in saved._options
