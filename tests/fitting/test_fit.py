import asyncio
import enum
import functools
import json
import random
import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from sklearn.linear_model import Ridge

import outlines_mlx
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import Feature
from outlines_mlx.fitting import heads
from outlines_mlx.fitting.task import FittedDecide
from outlines_mlx.questions import Choice, Predicate, Score, Tags
from outlines_mlx.running import run_requests
from outlines_mlx.tasks import Decide

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing is accepted")


class Size(enum.Enum):
    FEW = 1
    MANY = 2


QUESTIONS = {
    "colour": Choice("Colour?", ["red", "green", "blue"], examples=[("a red fox", "red")]),
    "dog": Predicate("A dog?"),
    "size": Score("How many?", Size),
    "about": Tags("About?", ["refund", "exchange"]),
}
COLOUR = {"colour": QUESTIONS["colour"]}


def rows(count, seed=0):
    """Texts that name their answers, which a random network's label scores know nothing of."""
    rng, texts, truths = random.Random(seed), [], []
    for number in range(count):
        truth = {name: rng.choice(list(it.options)) for name, it in QUESTIONS.items()}
        truth["about"] = [tag for tag in QUESTIONS["about"].options if rng.random() < 0.5]
        words = [truth["colour"], "dog" if truth["dog"] else "fox", *truth["about"]]
        words += ["hello" if truth["size"] is Size.FEW else "world"]
        texts.append(" ".join([*words * 2, f"{seed}{number:03}"]))
        truths.append(truth)
    return texts, truths


def shuffled_rows(count):
    """So that any part of them is a random sample of the rest."""
    return zip(*random.Random(0).sample([*zip(*rows(count), strict=True)], count), strict=True)


@pytest.fixture(scope="module")
def decider(model):
    texts, truths = rows(300)
    return model.fit(texts, QUESTIONS, truths, max_error=0.1)


def same(first, second):
    return list(first) == list(second) and all(
        first[name].accepted == second[name].accepted
        and first[name].probabilities == pytest.approx(second[name].probabilities, abs=2e-3)
        for name in first
    )


def test_it_learns_every_kind_of_question(model, decider):
    texts, truths = rows(100, seed=1)
    report = outlines_mlx.evaluate(decider.decide_batch(texts), truths)
    unfitted = outlines_mlx.evaluate(model.decide_batch(texts[:30], QUESTIONS), truths[:30])
    for name in QUESTIONS:
        assert report[name].accuracy > 0.9 > 0.75 > unfitted[name].accuracy
        assert report[name].accepted > 0.8 and report[name].accepted_error <= 0.1
    assert decider.report.count == 4 * 150 and decider.notes == []
    assert decider.decide(texts[0])["size"].expected == pytest.approx(
        truths[0]["size"].value - 1, abs=0.3
    )


def test_alone_batched_and_lazily_are_the_same_and_a_bad_row_fails_alone(decider):
    texts, _ = rows(6, seed=2)
    batch = decider.decide_batch(["", *texts], return_errors=True)
    assert isinstance(batch.pop(0), outlines_mlx.PromptError)
    assert all(map(same, batch, map(decider.decide, texts)))
    assert all(map(same, batch, decider.iter_decide(iter(texts))))


def test_the_weights_are_untouched_and_saved_deciders_answer_the_same(model, decider, tmp_path):
    for (_, now), (_, fresh) in zip(
        *(tree_flatten(it.parameters()) for it in (model.model, tiny.network())), strict=True
    ):
        assert mx.array_equal(now, fresh)
    decider.save(path := tmp_path / "it.json")
    assert "dog red" not in path.read_text() and "red dog" not in path.read_text()
    text, other = rows(1, seed=3)[0][0], tiny.model()
    loaded = other.load_decider(path, QUESTIONS)
    assert same(loaded.decide(text), decider.decide(text))
    assert loaded.report.accuracy == decider.report.accuracy and repr(loaded) == repr(decider)
    assert other.load_decider(path).decide(text).to_row() == loaded.decide(text).to_row()
    assert loaded._task.settings == other.load_decider(path, QUESTIONS)._task.settings
    assert loaded._task.settings != Decide(other, QUESTIONS).settings


def test_a_saved_decider_is_refused_under_anything_else(model, decider, tmp_path):
    decider.save(path := tmp_path / "it.json")
    adapted, halved = tiny.network(), tiny.network()
    linear_to_lora_layers(adapted, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    halved.set_dtype(mx.bfloat16)
    outlines_mlx.from_mlxlm(halved, tiny.byte_tokenizer()).load_decider(path)
    for other, questions, cause in [
        (tiny.model(seed=1), None, "another model"),
        (outlines_mlx.from_mlxlm(adapted, tiny.byte_tokenizer()), None, "another adapter"),
        (tiny.model(tokenizer=tiny.byte_tokenizer(f"Hi {tiny.CHATML}")), None, "chat template"),
        (model, QUESTIONS | {"dog": Predicate("A cat?")}, "another question 'dog'"),
        (model, COLOUR, "other questions"),
        (model, QUESTIONS | {"size": Score("How many?", ["few", "many"])}, "other values"),
    ]:
        with pytest.raises(ValueError, match=cause):
            other.load_decider(path, questions)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"heads": {"dog": {"asked": ""}}}))
    with pytest.raises(ValueError, match="is damaged"):
        model.load_decider(path)


def test_a_head_is_dropped_where_the_calibrated_scores_are_better(model):
    texts = [" ".join(random.Random(n).choices(tiny._CORPUS.split(), k=6)) for n in range(120)]
    # The examples change what `decide` says, and a head is not shown them.
    asked = {"it": Predicate("Is it?", examples=[(text, True) for text in texts[:3]])}
    shares = np.array([it["it"].probabilities[True] for it in model.decide_batch(texts, asked)])
    fitted = model.fit(texts, asked, shares > np.median(shares), max_error=0.2)
    assert "'it' by label scores" in repr(fitted) and fitted.report.accuracy > 0.9


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_head_with_label_scores_reads_a_long_text_once(architecture):
    model = tiny.model(architecture)
    task, flat = Decide(model, COLOUR), np.ones((2, 32), "f4")
    features = Feature(1, "mean"), Feature(1, "last", task.prompts.suffix("Which?"))
    weights = np.random.default_rng(0).normal(size=(1, 3, 64))
    fitted = {"colour": heads.Head(features, flat * 0, flat, weights, np.zeros((1, 3)))}
    texts = [f"{n} the quick brown fox " * 20 for n in range(3)]
    expected = model.decide_batch(texts, COLOUR)

    def predicted(scored):
        own = FittedDecide(task, fitted, scored, None)
        return run_requests(own, [functools.partial(own.predict, own.encode(it)) for it in texts])

    for ((both,), usage), ((alone,), _), decision in zip(
        predicted(COLOUR), predicted([]), expected, strict=True
    ):
        assert usage.prompt_tokens <= decision.usage.prompt_tokens + len(features[1].suffix)
        assert both.signals["head"] == pytest.approx(alone.signals["head"], abs=1e-3)
        assert both.answer.probabilities == pytest.approx(
            decision["colour"].probabilities, abs=1e-3
        )


def test_concurrent_calls_share_passes_and_a_cancelled_one_stops(model, decider, monkeypatch):
    texts, _ = rows(4, seed=4)
    expected, shapes, forward = decider.decide_batch(texts), [], Network.forward
    is_held, may_run = threading.Event(), threading.Event()

    def counted(self, layout, *rest):
        shapes.append((len(layout.rows), layout.width))
        return forward(self, layout, *rest)

    async def scenario():
        # The worker is held until every call has posted its job, and one its cancellation.
        model._worker._post(lambda: is_held.set() or may_run.wait(20))
        assert is_held.wait(20)
        calls = [asyncio.create_task(decider.adecide(text)) for text in ["fox " * 100, *texts]]
        while model._worker._commands.qsize() < len(calls):
            await asyncio.sleep(0.01)
        calls[0].cancel()
        await asyncio.wait(calls[:1])
        may_run.set()
        return await asyncio.gather(*calls[1:])

    monkeypatch.setattr(Network, "forward", counted)
    assert all(map(same, asyncio.run(scenario()), expected))
    assert max(shapes)[0] == 4 and max(width for _, width in shapes) < 100


def test_a_network_without_layers_says_so_and_is_calibrated():
    model = tiny.toy({"*": {"yes": 0.6, "no": 0.3}})
    with pytest.warns(UserWarning, match="no head can be fitted .*no list of layers"):
        fitted = model.fit(map(str, range(60)), {"it": Predicate("Is it?")}, [False] * 54 + [1] * 6)
    assert fitted.decide("Hi")["it"].value is False


def test_the_held_out_scores_are_those_of_refitting_and_the_useful_layer_is_found():
    rng = np.random.default_rng(0)
    right = rng.integers(3, size=(60, 1))
    states = {Feature(layer, "mean"): rng.normal(size=(60, 20)) for layer in range(1, 7)}
    states[Feature(2, "mean")][:, :6] += 3 * np.tile(np.eye(3)[right[:, 0]], 2)
    head, held_out = heads.train(states, right, classes=3, hints=0)
    assert head.features == (Feature(2, "mean"),)
    features = heads._inputs(head.features, states, head.centre, head.spread)
    refitted = [
        Ridge(penalty).fit(features[1:], np.eye(3)[right[1:, 0]]).predict(features[:1])
        for penalty in heads._PENALTIES
    ]
    assert any(np.allclose(each, held_out[0], atol=1e-4) for each in refitted)


def test_every_row_that_is_named_to_certify_counts(model):
    texts, truths = shuffled_rows(155)
    held_out = texts[119:], truths[119:]  # One text fits too, as a common one would.
    fitted = model.fit(texts[:120], COLOUR, truths[:120], max_error=0.1, certify=held_out)
    assert fitted.notes == [] and fitted.report.count == 36


def test_a_row_that_is_a_questions_example_does_not_certify(model):
    texts, truths = rows(30)
    question = Predicate("A dog?", examples=[(texts[n], truths[n]["dog"]) for n in range(10)])
    certified = model.fit(texts, {"dog": question}, truths).report._verdicts
    assert min(each.row for each in certified) >= 10


def test_bad_rows(model):
    texts, truths = rows(20)
    labels = [each["colour"] for each in truths]
    for arguments, certify, message in [
        ((texts[:4], COLOUR, labels[:4]), None, "too few rows"),
        ((texts, COLOUR, ["pink", *labels[1:]]), None, "row 0: the label 'pink' is none"),
        ((texts, COLOUR, [*labels[1:], None]), None, "row 19: the label is missing"),
        ((["", *texts[1:]], COLOUR, labels), None, "row 0: the input is empty"),
        ((texts, QUESTIONS, labels), None, "a truth is a dict by question name"),
        ((texts, QUESTIONS, [{"dog": True}] * 20), None, "no label for 'colour'"),
        ((texts, COLOUR, labels), ([texts[3].upper()], ["red"]), "also among those to fit on"),
        ((texts, COLOUR, labels), (["A red fox"], ["red"]), "questions' examples"),
        ((texts, COLOUR, labels), (["new"], ["pink"]), "row 0 to certify"),
        ((texts, COLOUR, labels), texts, "certify must be a pair"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(*arguments, certify=certify)

    labels = [each.replace("blue", "red") for each in labels]
    with pytest.warns(UserWarning) as caught:
        fitted = model.fit(texts * 2, COLOUR, labels * 2, certify=([], []))
    said = " ".join(str(each.message) for each in caught)
    assert "one row or none has the label 'blue'" in said
    assert "there are 0; label more" in said and fitted.decide("red")["colour"].accepted is False


def test_texts_of_another_kind_are_not_accepted_and_a_job_of_them_is_noticed(model, tmp_path):
    texts, truths = shuffled_rows(300)
    model.fit(texts[:240], COLOUR, truths[:240], max_error=0.2).save(tmp_path / "it.json")
    decider = model.load_decider(tmp_path / "it.json")
    strangers = [" ".join(random.Random(n).choices(tiny._CORPUS.split(), k=8)) for n in range(30)]
    own, others = decider.decide_batch(texts[240:]), decider.decide_batch(strangers)
    assert sum(each.accepted for each in own) >= 54
    assert sum(each.reason == each["colour"].reason == "unfamiliar" for each in others) >= 29
    drift = decider.drift()
    for part, is_noticed in (own, False), (others, True):
        for each in part:
            drift.add(each)
        assert bool(drift.notice) == is_noticed


def test_a_common_text_counts_as_often_as_it_comes(model):
    texts, truths = rows(150)
    labels = [each["colour"] for each in truths]
    # A quarter of the traffic is one text, whose label cannot be told from it.
    texts, labels = (
        texts + [texts[0]] * 50,
        labels + random.Random(0).choices(["red", "blue"], k=50),
    )
    fitted = model.fit(texts, COLOUR, labels, max_error=0.05)
    assert fitted.report.count == 100 and not fitted.decide(texts[0]).accepted


def test_min_recall_is_checked_first_and_then_kept(model):
    texts, truths = rows(120)
    with pytest.raises(ValueError, match="min_recall: the label 'pink' is none"):
        model.fit(texts, QUESTIONS, truths, min_recall={"colour": {"pink": 0.9}})
    with pytest.warns(UserWarning, match="no answer without 'red' is accepted"):
        fitted = model.fit(texts, COLOUR, truths, max_error=0.3, min_recall={"red": 0.99})
    decided = [each["colour"] for each in fitted.decide_batch(texts[:30])]
    assert {each.value for each in decided if each.accepted} == {"red"}
