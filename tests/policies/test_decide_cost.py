"""What spares a row work: the question before a short input, and options scored in part."""

import random

import numpy as np
import pytest
import tiny
import tiny_vision
from test_decide import PLAIN, close, record_tokens, shares

import outlines_mlx
from outlines_mlx.engine.protocol import Feature
from outlines_mlx.policies.decide import pruning, scoring
from outlines_mlx.policies.features import FeatureExtractor
from outlines_mlx.questions import Choice, Predicate, Score, Tags, Wording
from outlines_mlx.running import run_requests
from outlines_mlx.tasks import Decide

SHORT, LONG = "A fox.", "The quick brown fox jumps over the lazy dog. " * 12
ABOUT = "whatever was said of it in the first letter"
EXAMPLES = ["One for the road, please", "Two more to go with it"]
TEAM = Choice("Which team?", {"billing": ABOUT, "shipping": "parcels", "support": "the rest"})
QUESTIONS = {
    "team": TEAM,
    "taught": Choice("Who?", ["red", "blue"], examples=zip(EXAMPLES, ["red", "blue"], strict=True)),
    "anger": Score("How angry?", {"calm": ABOUT, "furious": ABOUT}),
    "rude": Predicate(f"Is it rude? Think of {ABOUT}, {ABOUT}, and {ABOUT}."),
    "about": Tags("About?", ["refund", "delay"], examples=[(it, ["delay"]) for it in EXAMPLES]),
    "small": Predicate("Is it urgent?"),
}


def names(count, seed):
    """Some share their first words, and some begin others."""
    words, draw = ["red", "fox", "card", "lost", "the", "dog", "pin", "top"], random.Random(seed)
    return sorted({" ".join(draw.sample(words, draw.randint(1, 4))) for _ in range(count)})


def test_what_is_fixed_stands_before_a_short_input_and_after_a_long_one(model):
    short, long = (model.render_questions(text, QUESTIONS) for text in (SHORT, LONG))
    fixed = {"team": ABOUT, "taught": EXAMPLES[0], "anger": ABOUT, "rude": ABOUT}
    for name, words in (fixed | {"about": EXAMPLES[0]}).items():
        before, after = short[name][0].split(SHORT)
        assert words in before and words not in after and "?" in after
        assert long[name][0].index(LONG) < long[name][0].index(words)
    assert short["small"] == [long["small"][0].replace(LONG, SHORT)]


def test_a_picture_comes_first_however_small_it_is(tmp_path):
    model = outlines_mlx.load(tiny_vision.save_checkpoint(tmp_path, "qwen2_vl"), vision=True)
    short, seen = (
        model.render_questions(given, {"it": TEAM})["it"][0]
        for given in (SHORT, [SHORT, tiny_vision.picture(0)])
    )
    assert short.index(ABOUT) < short.index(SHORT) and seen.index(SHORT) < seen.index(ABOUT)


def test_a_part_of_a_long_question_is_not_repeated_as_if_it_were_the_whole(model):
    rubric = Predicate(f"Is it good? Think of {ABOUT}, {ABOUT}, and {ABOUT}. Is it short?")
    prompts = model.render_questions(SHORT, {"one": QUESTIONS["rude"], "two": rubric})
    one, two = (prompt.split(SHORT)[1].split("<|im_end|>")[0] for (prompt,) in prompts.values())
    assert (one, two) == ("\n\nIs it rude? Yes or no?", "\n\nYes or no?")


def test_words_of_ones_own_keep_their_place_unless_told_otherwise(model):
    def is_first(**fields):
        prompt = model.render_questions(SHORT, {"it": TEAM}, wording=Wording(**fields))["it"][0]
        return prompt.index(ABOUT) < prompt.index(SHORT)

    own = "Of the text above: {question} {options}"
    assert is_first(system="Be fair.") and is_first(choice=own, question_first=True)
    assert not is_first(choice=own) and not is_first(question_first=False)


@pytest.mark.parametrize("tokenizer", [tiny.byte_tokenizer, tiny.sentencepiece_tokenizer])
def test_the_prompt_that_is_fed_is_the_one_that_is_shown(tokenizer, monkeypatch):
    model, question = tiny.model(tokenizer=tokenizer()), {"it": QUESTIONS["rude"]}
    (prompt,) = model.render_questions(SHORT, question, wording=PLAIN)["it"]
    assert prompt.index(ABOUT) < prompt.index(SHORT)
    expected = model.mlx_tokenizer.encode(prompt.removeprefix("<s>"))
    fed = record_tokens(model, monkeypatch)
    model.decide(SHORT, question, wording=PLAIN)
    assert fed[: len(expected)] == expected


def test_an_answer_is_the_same_whatever_the_layouts_beside_it():
    model = tiny.model()
    texts = [SHORT, LONG, [{"role": "user", "content": "Hi"}]]
    questions = QUESTIONS | {"many": Choice("Which?", names(30, 0))}
    for text, together in zip(texts, model.decide_batch(texts, questions), strict=True):
        alone = {}
        for name, question in questions.items():
            alone |= shares(model.decide(text, {name: question}))
        assert shares(together) == close(alone)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("calls", ["batch", "single", "batch without a cache"])
def test_what_is_fixed_is_not_fed_for_each_row(architecture, calls, monkeypatch):
    model, texts = tiny.model(architecture), [f"{n} dogs" for n in range(8)]
    marked = {name: Score(f"{name}?", {"a": f"\x07{ABOUT}", "b": ABOUT}) for name in "XY"}
    (mark,) = model.mlx_tokenizer.encode("\x07")
    fed = record_tokens(model, monkeypatch)
    if calls == "single":
        assert [model.decide(text, marked) for text in texts][-1].usage.cached_tokens > 100
    else:
        if calls != "batch":
            model.prefix_cache.max_bytes = 0
        model.decide_batch(texts, marked)
    # For each question: its priors in both layouts, and then at most once more.
    assert fed.count(mark) <= 2 * 3


def test_a_description_is_scored_only_where_no_list_shows_it(monkeypatch):
    def decided(about):
        question = Choice("Which?", {"red": about, "blue": ""})
        return tiny.toy(odds).decide("A", {"it": question}, wording=PLAIN)["it"].probabilities

    odds = {'"': {"red": 0.5, "blue": 0.4}}
    assert decided("unlikely") == close({"red": 5 / 9, "blue": 4 / 9})
    monkeypatch.setattr("outlines_mlx.policies.decide.variants._MAX_LISTED", 1)
    assert decided("unlikely")["red"] < 0.01


def test_a_listed_option_counts_until_it_differs_from_the_others():
    odds = {'"': {"art": 0.6, "red": 0.3}, "art": {"ist": 0.5}, "red": {"wood": 0.01}}
    options = ["art", "artist", "redwood trees of the north"]
    answer = tiny.toy(odds).decide("A", {"it": Choice("B?", options)}, wording=PLAIN)["it"]
    assert answer.coverage == close(0.9)


def assert_within_bound(found, exact):
    allowed = np.clip((1 - found) / 10, 1e-4, 0.03)
    assert (np.abs(found - exact) <= allowed + 1e-5).all()
    assert found.argmax() == exact.argmax()


def test_the_bound_holds_whatever_the_unscored_tokens_come_to():
    draw, spared = np.random.default_rng(0), 0
    for _ in range(300):
        count = draw.integers(2, 200)
        scores, costs = draw.normal(0, draw.uniform(0.1, 8), count), draw.integers(0, 4, count)
        exact = scores - np.where(costs, draw.choice([0, 1, 30]) * draw.random(count), 0)
        while more := pruning.to_finish(np.where(costs, scores, exact), costs, 1):
            costs[more] = 0
        spared += costs.any()
        found = np.exp(np.where(costs, scores - np.log(2), exact))
        assert_within_bound(found / found.sum(), np.exp(exact) / np.exp(exact).sum())
    assert spared > 200


@pytest.mark.parametrize(
    ("architecture", "count", "has_prior"),
    [("llama", 20, True), ("llama", 60, True), ("llama", 60, False), ("qwen3_5", 20, True)],
)
@pytest.mark.parametrize("is_listed", [True, False])
def test_probabilities_are_within_the_bound_of_scoring_every_option(
    architecture, count, has_prior, is_listed, monkeypatch
):
    if not is_listed:
        monkeypatch.setattr("outlines_mlx.policies.decide.variants._MAX_LISTED", 1)
    model, question = tiny.model(architecture), {"it": Choice("Which?", names(count, count))}
    texts, wording = [*names(3, 1), LONG[:200]], Wording(content_free_prior=has_prior)
    model.decide("Hi", question, wording=wording)
    asked, forward = [], scoring.CandidateScorer.forward

    def counting(scorer, context, nodes, stem):
        asked.extend(nodes)
        return forward(scorer, context, nodes, stem)

    def decided():
        asked.clear()
        decisions = model.decide_batch(texts, question, wording=wording)
        return np.array([list(it["it"].probabilities.values()) for it in decisions]), len(asked)

    monkeypatch.setattr(scoring.CandidateScorer, "forward", counting)
    found, nodes = decided()
    monkeypatch.setattr(scoring, "to_finish", lambda _, costs, __: np.flatnonzero(costs).tolist())
    exact, all_nodes = decided()
    for own, expected in zip(found, exact, strict=True):
        assert_within_bound(own, expected)
    assert nodes < all_nodes or not is_listed


def test_hidden_states_are_those_of_the_input_alone_with_the_question_first(model):
    task, feature = Decide(model, {"it": QUESTIONS["anger"]}), Feature(1, "mean")
    extractor, context = FeatureExtractor([feature], task.prompts.prefix()), task.encode(SHORT)
    requests = [lambda progress: task.prompts.decide_and_extract(context, progress, extractor)]
    ((decision, hidden),) = run_requests(task, requests)
    (alone,) = tiny.hidden_states(model, [context], [feature], task.prompts.prefix())
    assert hidden[feature] == close(alone[feature])
    assert shares(decision) == close(shares(model.decide(SHORT, task.questions)))
