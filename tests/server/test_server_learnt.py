"""Serving a decider or a calibration, and quotes."""

import contextlib
import enum
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tiny

import outlines_mlx
from outlines_mlx.engine.network import Network
from outlines_mlx.questions import Choice, Predicate
from outlines_mlx.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:.*(nothing is accepted|one row or none)")

COLOURS = ["red", "green", "blue"]
TRUTHS = random.Random(0).choices(COLOURS, k=40)
TEXTS = [f"{colour} {colour} fox {number}" for number, colour in enumerate(TRUTHS)]
QUESTIONS = {"colour": Choice("Colour?", COLOURS)}
COLOUR = {"type": "choice", "instructions": "Colour?"}
ASKED = [
    {"type": "predicate", "instructions": "A dog?"},
    COLOUR | {"choices": [{"value": each} for each in COLOURS[::-1]]},
]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "x-quote": True}}}
SCHEMA["required"] = ["word"]


@contextlib.contextmanager
def serving(model, **settings):
    with Server(model, port=0, log_level="error", **settings).in_background() as url:
        yield lambda route, **body: httpx.post(f"{url}/v1/{route}", json=body, timeout=60).json()


def chat(post, text, **fields):
    messages = [{"role": "user", "content": text}]
    reply = post("chat/completions", messages=messages, temperature=0, **fields)
    return reply["choices"][0] if "choices" in reply else reply


@pytest.mark.parametrize("kind", ["decider", "calibration"])
def test_its_own_questions_are_answered_as_in_the_library(model, kind):
    if kind == "decider":
        learnt = model.fit(TEXTS, QUESTIONS, TRUTHS, max_error=0.3)
        want = learnt.decide("red red fox")["colour"]
    else:
        learnt = outlines_mlx.calibrate(model.decide_batch(TEXTS, QUESTIONS), TRUTHS, max_error=0.9)
        want = learnt.apply(model.decide("red red fox", QUESTIONS))["colour"]
    assert want.accepted

    with serving(model, **{kind: learnt}) as post:
        dog, colour = post("decisions", input="red red fox", questions=ASKED)["answers"]
        assert "accepted" not in dog and colour["accepted"] and colour["choice"] == want.value
        assert colour["confidence"] == pytest.approx(want.confidence, abs=1e-3)
        assert sorted(colour["plausible"]) == sorted(want.plausible)
        asked = {"it": COLOUR | {"criteria": dict.fromkeys(COLOURS)}}
        assert post("systemone", state="red red fox", questions=asked)["answers"]["it"]["accepted"]
        error = post("decisions", input="Hi", questions=[ASKED[0] | {"name": "colour"}])["error"]
        assert "another question 'colour'" in error["message"]
    with pytest.raises(ValueError, match="another model"):
        Server(tiny.model(seed=1), port=0, **{kind: learnt})


def test_replies_say_if_a_deciders_rows_were_model_labelled(model):
    labelling = model.labelling(TEXTS, QUESTIONS, max_error=0.3, teacher="big")
    labelling.add(dict(enumerate(TRUTHS)))
    with serving(model, decider=labelling.decider()) as post:
        asked = {"it": COLOUR | {"criteria": dict.fromkeys(COLOURS)}}
        assert "model-labelled by big" in post("systemone", state="red", questions=asked)["labels"]
        assert "model-labelled by big" in post("decisions", input="red", questions=ASKED)["labels"]
        assert "labels" not in post("decisions", input="red", questions=ASKED[:1])


def test_concurrent_requests_to_a_decider_share_passes(model, monkeypatch):
    decider = model.fit(TEXTS, QUESTIONS, TRUTHS, max_error=0.3)
    want = [each["colour"].confidence for each in decider.decide_batch(TEXTS[:4])]
    sizes, forward = [], Network.forward
    is_held, may_run = threading.Event(), threading.Event()
    monkeypatch.setattr(Network, "forward", lambda *a: sizes.append(len(a[1].rows)) or forward(*a))

    with serving(model, decider=decider) as post, ThreadPoolExecutor(4) as pool:
        model._worker._post(lambda: is_held.set() or may_run.wait(20))
        assert is_held.wait(20)
        replies = [
            pool.submit(post, "decisions", input=it, questions=ASKED[1:]) for it in TEXTS[:4]
        ]
        while model._worker._commands.qsize() < 4 and not replies[0].done():
            time.sleep(0.01)
        may_run.set()
        got = [each.result()["answers"][0]["confidence"] for each in replies]
    assert got == pytest.approx(want, abs=1e-3) and max(sizes) == 4


def test_calibrated_rankings(model):
    calibration = outlines_mlx.calibrate(model.rank_batch(TEXTS, COLOURS), TRUTHS, max_error=0.9)
    ranking = model.rank("Hi", COLOURS)
    want = calibration.apply(ranking)
    with serving(model, calibration=calibration) as post:
        choice = chat(post, "Hi", guided_choice=COLOURS)
        calibrated = choice["ranking"]["calibrated"]
        assert (calibrated["value"], calibrated["accepted"]) == (want.value, want.accepted)
        assert choice["accepted"] == (want.accepted and want.value == ranking.best.value)
        assert "accepted" not in chat(post, "Hi", guided_choice=["yes", "no"])


def test_quotes_their_spans_and_calibrated_fields(model):
    truths = [{"word": each} for each in TRUTHS]
    calibration = outlines_mlx.calibrate(model.complete_batch(TEXTS, SCHEMA), truths, max_error=0.9)
    want = model.complete("Hi", SCHEMA, source="lazy dog")
    with serving(model, calibration=calibration) as post:
        choice = chat(post, "Hi", guided_json=SCHEMA, source="lazy dog")
        field, answer = choice["fields"]["/word"], calibration.apply(want)["/word"]
        assert field["source_spans"] == list(map(list, want.fields["/word"].source_spans))
        assert choice["accepted"] == field["accepted"] == answer.accepted
        assert field["confidence"] == pytest.approx(answer.confidence, abs=1e-3)
        assert chat(post, "Hi", guided_json=SCHEMA)["fields"]["/word"]["value"] == "Hi"
        assert "no words" in chat(post, "Hi", guided_json=SCHEMA, source=" ")["error"]["message"]
        assert (
            chat(post, "Hi", guided_json=SCHEMA, source="a" * 500_001)["error"]["param"] == "source"
        )
        assert "source applies" in chat(post, "Hi", source="dog")["error"]["message"]


def test_a_calibrated_request_runs_with_the_calibrated_settings(model):
    options = {"prior": "N/A", "by": "token_mean"}
    prompts = [f"Colour of: {text}" for text in TEXTS]
    rankings = model.rank_batch(prompts, COLOURS, **options)
    calibration = outlines_mlx.calibrate(
        rankings, [it.best.value for it in rankings], max_error=0.9
    )
    want = calibration.apply(rankings[0])
    assert want.accepted
    with serving(model, calibration=calibration) as post:

        def choice(text, **fields):
            messages = [{"role": "user", "content": text}]
            reply = post("chat/completions", messages=messages, guided_choice=COLOURS, **fields)
            return reply["choices"][0]

        served = choice(prompts[0], seed=3)
        assert (served["accepted"], served["reason"]) == (True, None)
        assert served["message"]["content"] == want.value
        confidence = served["ranking"]["calibrated"]["confidence"]
        assert confidence == pytest.approx(want.confidence, abs=1e-3)
        for cause, other in {
            "temperature": choice(prompts[0], temperature=1),
            "by": choice(prompts[0], by="sum"),
            "prompt": choice("Animal of: red fox"),
        }.items():
            assert other["accepted"] is False and other["reason"].endswith(f"another {cause}")


def test_a_calibrated_schema_is_known_as_clients_send_it(model):
    colour = {"enum": COLOURS, "description": "Of the fox"}
    schema = {"type": "object", "properties": {"colour": colour}, "required": ["colour"]}
    records = model.complete_batch(TEXTS, schema, rank_fields=False)
    calibration = outlines_mlx.calibrate(records, [it.value for it in records], max_error=0.9)
    want = calibration.apply(records[0])
    sent = {"name": "it", "schema": schema | {"additionalProperties": False}}
    with serving(model, calibration=calibration) as post:
        choice = chat(post, TEXTS[0], response_format={"type": "json_schema", "json_schema": sent})
        assert (choice["accepted"], choice["reason"]) == (want.accepted, want.reason)
        confidence = choice["fields"]["/colour"]["confidence"]
        assert confidence == pytest.approx(want["/colour"].confidence, abs=1e-3)
        cut = chat(post, TEXTS[0], guided_json=schema, max_tokens=2)
        assert (cut["accepted"], cut["reason"]) == (False, "cut short")
        assert "accepted" not in chat(post, TEXTS[0], guided_json=SCHEMA)


@pytest.mark.parametrize("kind", ["decider", "calibration"])
def test_a_whole_row_is_accepted_as_in_the_library(model, kind):
    questions = QUESTIONS | {"dog": Predicate("A dog?")}
    truths = [{"colour": each, "dog": each == "red"} for each in TRUTHS]
    if kind == "decider":
        learnt = model.fit(TEXTS, questions, truths, max_error=0.6)
        want = learnt.decide(TEXTS[0])
    else:
        learnt = outlines_mlx.calibrate(
            model.decide_batch(TEXTS, questions), truths, max_error=0.95
        )
        want = learnt.apply(model.decide(TEXTS[0], questions))
    assert want.accepted
    other = {"type": "predicate", "instructions": "A cat?"}
    with serving(model, **{kind: learnt}) as post:
        whole = post("decisions", input=TEXTS[0], questions=ASKED)
        assert (whole["accepted"], whole["reason"]) == (True, None)
        more = post("decisions", input=TEXTS[0], questions=[*ASKED, other])
        assert (more["accepted"], more["reason"]) == (False, "uncertified")
        assert "accepted" not in post("decisions", input=TEXTS[0], questions=[other])


def test_a_calibration_of_a_numbered_enum_is_served_by_its_members_names(model):
    colour = enum.IntEnum("Colour", ["RED", "GREEN", "BLUE"])
    questions = {"colour": Choice("Colour?", colour)}
    decisions, truths = model.decide_batch(TEXTS, questions), [1] * 30 + [2, 2, 2, 3, 3] * 2
    calibration = outlines_mlx.calibrate(decisions, truths, max_error=0.5)
    want = calibration.apply(decisions[0])["colour"]
    assert want.confidence != pytest.approx(decisions[0]["colour"].confidence, abs=0.01)
    with serving(model, calibration=calibration) as post:
        (answer,) = post("decisions", input=TEXTS[0], questions=ASKED[1:])["answers"]
    shares = {colour[it["value"].upper()]: it["probability"] for it in answer["probabilities"]}
    assert shares == pytest.approx(want.probabilities, abs=1e-3)

    stored = [outlines_mlx.from_dict(each.to_dict()) for each in decisions]  # Without the names.
    with serving(model, calibration=outlines_mlx.calibrate(stored, truths)) as post:
        error = post("decisions", input=TEXTS[0], questions=ASKED[1:])["error"]
    assert "other values for these options" in error["message"]


def test_calibrated_reasoning_leaves_room_for_the_answer():
    table = {"*": {"a": 0.9}}  # It reasons until the budget is spent.
    template = "{% for m in messages %}{{ m.content }}{% endfor %}>"
    model = tiny.toy(table, control=("<think>", "</think>"), chat_template=template)
    schema = {"type": "object", "properties": {"it": {"enum": COLOURS}}, "required": ["it"]}
    record = model.complete("Hi", schema, thinking=True)
    calibration = outlines_mlx.calibrate([record] * 10, [record.value] * 10, texts=TEXTS[:10])
    with serving(model, calibration=calibration) as post:
        assert chat(post, "Hi", guided_json=schema)["message"]["content"] == record.text
