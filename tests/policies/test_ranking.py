"""Choices are decided by whole candidates. The toys' odds make each right answer plain."""

import enum
import math
from typing import Literal

import mlx.core as mx
import numpy as np
import outlines
import pytest
import tiny
from outlines.types import Regex
from pytest import approx

from outlines_mlx import ConstraintError, ContextLengthError, PromptError, TruncatedError

NESTED = {
    "*": {"art": 0.9},
    "art": {"ist": 0.9, "<end>": 0.05},
    "ist": {"<end>": 0.9},
}
CARPET = {"*": {"car": 0.6, "dog": 0.3}, "car": {"pet": 0.01}}


def likelihoods(ranking):
    return {each.value: math.exp(each.logprob) for each in ranking}


def test_every_candidate_has_its_likelihood_and_its_share():
    ranking = tiny.toy({"*": {"refund": 0.06, "exchange": 0.02}}).rank("?", ["exchange", "refund"])
    assert [each.value for each in ranking] == ["refund", "exchange"]
    assert likelihoods(ranking) == approx({"refund": 0.06, "exchange": 0.02}, rel=1e-4)
    assert [each.probability for each in ranking] == approx([0.75, 0.25], rel=1e-4)
    assert ranking.coverage == approx(0.08, rel=1e-4)
    token = ranking.best.completion.tokens[0]
    assert (token.allowed_mass, token.probability) == approx((0.08, 0.75), rel=1e-4)


def test_the_end_token_lets_a_prefix_lose():
    ranking = tiny.toy(NESTED).rank("?", ["art", "artist"], end=True)
    assert likelihoods(ranking) == approx({"artist": 0.729, "art": 0.045}, rel=1e-4)


def test_without_the_end_token_a_prefix_gives_up_the_share_that_runs_on():
    ranking = tiny.toy(NESTED).rank("?", ["art", "artist"])
    assert likelihoods(ranking) == approx({"art": 0.9, "artist": 0.81}, rel=1e-4)
    assert [math.exp(each.score) for each in ranking] == approx([0.81, 0.09], rel=1e-3)
    assert ranking.coverage == approx(0.9, rel=1e-4)


def test_the_end_counts_after_a_chat_and_sums_over_the_end_tokens():
    table = {"*": {"yes": 0.5}, "yes": {"<end>": 0.2, "<|im_end|>": 0.4}}
    model = tiny.toy(table, control=["<|im_start|>", "<|im_end|>"], chat_template=tiny.CHATML)
    assert likelihoods(model.rank("?", ["yes"])) == approx({"yes": 0.3}, rel=1e-4)
    assert likelihoods(model.rank("?", ["yes"], chat=False)) == approx({"yes": 0.5}, rel=1e-4)


class Thing(enum.Enum):
    CARPET = "carpet"
    DOG = "dog"


@pytest.mark.parametrize(
    "output_type",
    [
        ["carpet", "dog"],
        Literal["carpet", "dog"],
        Thing,
        Regex("(carpet|dog)"),
        Regex("((?:carpet)|(dog))"),
        Regex("^carpet$|^dog$"),
        Regex(r"\A(?P<thing>carpet|dog)\Z"),
        Regex("carpet") | Regex("dog"),
        outlines.types.Choice(["carpet", "dog"]),
        outlines.types.either("carpet", "dog"),
    ],
)
def test_a_likely_first_token_does_not_win_the_choice(output_type):
    model = tiny.toy(CARPET)
    assert model("?", output_type) == "dog"
    assert model("?", Regex("carpe[t]|dog")) == "carpet"


def test_an_empty_literal_and_a_json_enum_are_ranked_too():
    model = tiny.toy(CARPET | {"dog": {"<end>": 0.9}, "pet": {"<end>": 0.9}})
    assert model("?", Literal["carpet", "dog", ""]) == model("?", Regex("carpet|dog|")) == "dog"
    model = tiny.toy({"*": {"1": 0.6, "2": 0.3}, "1": {"0": 0.01}})
    result = model.complete("?", {"type": "integer", "enum": [10, 2, "x"]}, rank_fields=True)
    assert result.value == 2
    assert [each.value for each in result.fields[""].alternatives] == [2, 10]


def test_a_choice_that_is_ruled_out_does_not_spoil_an_estimated_prior():
    (ranking, _) = tiny.toy({"*": {"a": 0.5, "b": 0.0}}).rank_batch(
        ["1", "2"], ["a", "b"], prior="batch"
    )
    assert [each.probability for each in ranking] == [1.0, 0.0]


def test_sums_are_the_default_and_means_are_by_name():
    table = {"*": {"A": 0.3, "w": 0.05}, "w": {"x": 0.99}, "x": {"y": 0.99}, "y": {"z": 0.99}}
    model = tiny.toy(table)
    assert model.rank("?", ["A", "wxyz"]).best.value == "A"
    for by in ("token_mean", "byte_mean"):
        best = model.rank("?", ["A", "wxyz"], by=by).best
        assert (best.value, best.score) == ("wxyz", approx(math.log(0.05 * 0.99**3) / 4, rel=1e-4))


def test_an_unlikely_candidate_is_scored_exactly():
    crowd = {f"w{index}": 0.002 for index in range(397)}
    model = tiny.toy({"*": {"yes": 0.1, "no": 0.1, **crowd, "abstain": 0.001}})
    last = model.rank("?", ["yes", "no", "abstain"])[-1]
    assert (last.value, last.completion.tokens[0].rank) == ("abstain", 400)
    assert last.logprob == approx(math.log(0.001), rel=1e-4)


def test_a_token_that_spans_the_join_is_scored_but_not_repeated():
    model = tiny.toy({":": {" red": 0.5, " blue": 0.2, " ": 0.01}, "*": {"red": 0.01, "blue": 0.9}})
    ranking = model.rank("Colour: ", ["red", "blue"])
    assert likelihoods(ranking) == approx({"red": 0.5, "blue": 0.2}, rel=1e-4)
    (token,) = ranking.best.completion.tokens
    assert (token.text, token.bytes) == ("red", b" red")
    assert model("Colour: ", Literal["red", "blue"]) == "red"


def test_a_prompt_that_a_candidate_would_swallow_is_tokenised_apart():
    model = tiny.toy({"note": {"book": 0.25}, "*": {"notebook": 0.1}})
    assert likelihoods(model.rank("note", ["book"])) == approx({"book": 0.25}, rel=1e-4)
    assert model.score("book", prompt="note").logprob == approx(math.log(0.25), rel=1e-4)


BIASED = {
    "1": {"yes": 0.8, "no": 0.1},
    "2": {"yes": 0.6, "no": 0.3},
    "0": {"yes": 0.7, "no": 0.15},
}


def test_each_form_of_prior_corrects_a_favourite_label():
    model, labels = tiny.toy(BIASED), ["yes", "no"]
    prior = model.estimate_prior(["1", "2"], labels)
    assert prior == approx({"yes": math.log(0.48) / 2, "no": math.log(0.03) / 2}, rel=1e-4)
    assert [each.best.value for each in model.rank_batch(["1", "2"], labels)] == ["yes", "yes"]
    for form in (prior, "batch", "0"):
        rankings = model.rank_batch(["1", "2"], labels, prior=form)
        assert [each.best.value for each in rankings] == ["yes", "no"]
    corrected = model.rank("2", labels, prior="0").best
    assert (corrected.score, corrected.logprob) == approx((math.log(2), math.log(0.3)), rel=1e-3)
    assert outlines.generate.choice(model, labels)("2", prior=prior) == "no"
    assert len(model.rank_batch(["1", "2"], labels, prior="batch", k=1)[0]) == 1


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"yes": 0.0}, "no score for the choice 'no'"),
        ({"yes": 0, "no": "x"}, "number"),
        ("batch", "rank_batch"),
        ("Batch", "prior must be"),
        ("saved/prior.json", "load a stored one first"),
        ({"version": 1, "scores": {}}, r"its keys are \['version', 'scores'\]"),
    ],
)
def test_a_prior_that_cannot_apply_is_refused(model, prior, message):
    with pytest.raises(ValueError, match=message):
        model.rank("?", ["yes", "no"], prior=prior)


def test_sampling_a_choice_draws_from_the_ranking():
    model = tiny.toy({"*": {"car": 0.6, "dog": 0.3}, "car": {"pet": 1 / 6}})
    draw = outlines.generate.choice(model, ["carpet", "dog"], outlines.samplers.multinomial(400))
    assert draw("?", seed=0).count("dog") / 400 == approx(0.75, abs=0.06)


def test_logit_bias_steers_a_choice_without_changing_its_likelihood():
    model = tiny.toy(CARPET)
    (car,) = model.mlx_tokenizer.encode("car")
    result = model.complete("?", Thing, logit_bias={car: 10.0})
    assert (result.value, result.logprob) == ("carpet", approx(math.log(0.006), rel=1e-4))


def test_a_choice_longer_than_max_tokens_is_truncated_or_closed():
    model = tiny.toy(NESTED)
    with pytest.raises(TruncatedError):
        _ = model.complete("?", ["art", "artist"], max_tokens=1).value
    closed = model.complete("?", ["art", "artist"], max_tokens=1, on_limit="close")
    assert (closed.value, closed.finish_reason) == ("artist", "length")


def test_a_candidate_is_found_by_its_text_or_value(model):
    ranking = model.rank("?", model.compile({"enum": ["yes", "no"]}))
    assert ranking["no"] is ranking['"no"'] and ranking["no"].value == "no"
    assert [model.rank("?", bool)[key].value for key in (True, False)] == [True, False]
    with pytest.raises(KeyError, match="'maybe' is not among"):
        ranking["maybe"]


def test_choices_keep_their_values(model):
    assert {each.value for each in model.rank("?", Literal[1, 10, "one", None])} == {
        1,
        10,
        "one",
        None,
    }
    assert {each.value for each in model.rank("?", Thing)} == {"carpet", "dog"}
    assert {each.value for each in model.rank("?", (word for word in "ab"))} == {"a", "b"}


def test_a_ranking_runs_its_prompt_and_candidates_in_one_pass(model):
    labels = [f"label {index}" for index in range(30)]
    assert model.rank("Which one?", labels).usage.forward_passes == 1


def test_pruning_computes_fewer_positions(monkeypatch):
    model = tiny.model()
    labels = [f"{first}{index} and so on" for first in "abcdefghijklmnop" for index in range(20)]
    fed = []
    forward = type(model.model).__call__

    def counting(self, inputs, cache=None):
        fed.append(inputs.size)
        return forward(self, inputs, cache)

    monkeypatch.setattr(type(model.model), "__call__", counting)
    prior = dict.fromkeys(labels, 0.0) | {labels[7]: -70.0}
    whole = model.rank("?", labels, prior=prior)
    all_positions, fed[:] = sum(fed), []
    assert model.rank("?", labels, prior=prior, k=1).best.value == whole.best.value
    assert sum(fed) < all_positions / 5


def test_thousands_of_choices_are_scored_in_parts(model):
    labels = [f"item {index}" for index in range(3000)]
    ranking = model.rank("?", labels)
    assert sum(each.probability for each in ranking) == approx(1)
    for each in (ranking[0], ranking[1500], ranking[-1]):
        assert each.logprob == approx(
            model.score(each.text, prompt="?", end=True).logprob, abs=2e-3
        )


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([], "empty"),
        (["a", ""], "empty"),
        (["a", "b", "a"], "duplicate choice 'a'"),
        ([1, "1"], "duplicate"),
        ("yes", "must be a list"),
        ([{"a": 1}], "must be text"),
        (["a", math.nan], "not nan"),
        (Regex("a+"), "use search"),
    ],
)
def test_bad_choices_are_named(model, choices, message):
    with pytest.raises(ConstraintError, match=message):
        model.rank("?", choices)


def test_a_choice_that_does_not_fit_or_cannot_be_spelled_is_refused():
    model = tiny.toy(CARPET, context_length=4)
    with pytest.raises(ContextLengthError, match="longest choice"):
        model.rank("?", ["dog", "a long answer"])
    with pytest.raises(PromptError, match="surrogate"):
        model.rank("?", ["dog", "\ud800"])


def test_an_array_of_numbers_is_a_list_of_choices(model):
    expected = model.rank("?", [1, 2, 3, 4, 5])
    for choices in (np.arange(1, 6), list(np.arange(1, 6)), mx.arange(1, 6), range(1, 6)):
        ranking = model.rank("?", choices)
        assert [(each.value, type(each.value)) for each in ranking] == [
            (each.value, int) for each in expected
        ]
    assert model.rank_batch(["?", "!"], np.array([[1, 2], [3, 4]]))[1].best.value in (3, 4)
    assert model.complete("?", np.arange(1, 6)).value == expected.best.value
