"""Typed questions over HTTP, with the real clients of both formats."""

import json

import openai
import pytest
import typesafe_sdk
from backports import zstd
from serving import connect, error_in, run_recipe

from outlines_mlx.questions import Choice, Predicate, Score

TEXT = "The quick brown fox wants a refund."
TEAMS = {"billing": "Charges", "shipping": ""}
LEVELS = ["low", "high", "very high"]
QUESTIONS = {
    "team": Choice("Which team?", TEAMS),
    "urgent": Predicate("Is it urgent?"),
    "anger": Score("How angry?", LEVELS),
}
URGENT = {"type": "predicate", "instructions": "Is it urgent?"}
NOUL = {"type": "noul", "instructions": "Is it urgent?"}


def close(value):
    return pytest.approx(value, abs=1e-3)


def choice_of(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": v} for v in values]}


def test_decisions_are_the_librarys(client, model):
    choices = [{"value": value, "description": about} for value, about in TEAMS.items()]
    levels = [{"label": label} for label in LEVELS]
    asked = [
        {"type": "choice", "name": "team", "instructions": "Which team?", "choices": choices},
        URGENT,
        {"type": "score", "instructions": "How angry?", "levels": levels},
    ]
    raw = connect(client).decisions.with_raw_response.create(model="m", input=TEXT, questions=asked)
    reply = openai.types.Decision.model_validate_json(raw.text)  # The client itself checks nothing.
    (team, urgent, anger), expected = reply.answers, model.decide(TEXT, QUESTIONS)

    assert (team.name, team.choice) == ("team", expected["team"].value)
    assert team.confidence == close(expected["team"].confidence)
    shares = {each.value: each.probability for each in team.probabilities}
    assert shares == close(expected["team"].probabilities)
    assert urgent.probability == close(expected["urgent"].probabilities[True])
    assert anger.score == close(expected["anger"].expected)
    assert [(each.value, each.label) for each in anger.probabilities] == list(enumerate(LEVELS))
    assert reply.usage.input_tokens == expected.usage.prompt_tokens


def test_a_transcript_is_shown_whole_and_booleans_stay_booleans(client, model):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Refund me."}]},
        {"type": "function_call", "call_id": "7", "name": "refund", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "7", "output": "done"},
    ]
    chat = [
        {"role": "user", "content": "Refund me."},
        {"role": "assistant's call 7 of refund", "content": "{}"},
        {"role": "result of call 7", "content": "done"},
    ]
    sdk = connect(client)
    (got,) = sdk.decisions.create(
        model="m", input=items, questions=[choice_of(True, False)]
    ).answers
    expected = model.decide(chat, {"it": Choice("Which?", [True, False])})["it"]
    assert got.choice is expected.value
    assert got.confidence == close(expected.confidence)


@pytest.mark.parametrize("compression", [False, "zstd"])
def test_system_one_is_the_librarys(client, model, compression):
    sdk = typesafe_sdk.TypeSafeClient(base_url=client.url, api_key="k", compression=compression)
    state = {"subject": "Refund", "lines": [TEXT] * 40}
    asked = {
        "team": typesafe_sdk.Choice(instructions="Which team?", criteria=TEAMS),
        "urgent": typesafe_sdk.Noul(instructions="Is it urgent?"),
        "anger": typesafe_sdk.Score(instructions="How angry?", criteria=LEVELS),
    }
    answers, expected = sdk.system_one(state, asked).answers, model.decide(state, QUESTIONS)

    assert answers["team"].choice == expected["team"].value
    assert answers["team"].probabilities == close(expected["team"].probabilities)
    assert answers["team"].confidence == close(2 * expected["team"].confidence - 1)
    assert answers["urgent"].noul == close(expected["urgent"].probabilities[True])
    assert answers["anger"].score == close(expected["anger"].expected)
    assert answers["anger"].legend == dict(enumerate(LEVELS))
    assert [each.name for each in sdk.models.list().models] == ["tiny"]


def test_the_recipes(client):
    assert run_recipe("decisions", client)["team"].choice in TEAMS
    assert 0 < run_recipe("typesafe-sdk", client)["answers"]["anger"].score < 1


PICTURE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
MANY = choice_of(*map(str, range(255)))


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("decisions", {"input": " "}, "input", "empty"),
        ("decisions", {"input": "fox " * 3000}, "input", "context"),
        ("decisions", {"input": PICTURE}, "input", "picture"),
        ("decisions", {"input": [{"type": "function_call"}]}, "input[0]", "arguments"),
        ("decisions", {"questions": []}, "questions", "at least 1"),
        ("decisions", {"questions": [URGENT] * 401}, "questions", "400"),
        ("decisions", {"questions": [MANY] * 40}, "questions", "10,000"),
        ("decisions", {"questions": [URGENT, choice_of("a")]}, "questions[1]", "too few"),
        ("decisions", {"questions": [choice_of("a", "a")]}, "questions[0]", "the same"),
        ("decisions", {"questions": [URGENT | {"levels": []}]}, "questions[0]", "levels"),
        ("decisions", {"temperature": 1}, "temperature", "temperature"),
        ("systemone", {"state": None}, "state", "required"),
        ("systemone", {"questions": {"q": {"type": "box"}}}, "questions.q.type", "noul"),
        ("systemone", {"questions": {"q": {"type": "noul"}}}, "questions.q", "needs a text"),
        ("systemone", {"questions": {"q": NOUL | {"criteria": [1]}}}, "questions.q", "criteria"),
    ],
)
def test_what_cannot_be_honoured_is_named(client, route, body, param, words):
    good = {
        "decisions": {"input": TEXT, "questions": [URGENT]},
        "systemone": {"state": TEXT, "questions": {"q": NOUL}},
    }
    error = error_in(client.http.post(f"/v1/{route}", json=good[route] | body), 400)
    assert error["param"] == param
    assert words in error["message"]
    client.wait_for(jobs=0, queued_choices=0)


def test_a_compressed_body_is_held_to_the_limit_once_expanded(client):
    def post(content, encoding="zstd"):
        headers = {"content-type": "application/json", "content-encoding": encoding}
        return client.http.post("/v1/systemone", content=content, headers=headers)

    def body(state):
        return zstd.compress(json.dumps({"state": state, "questions": {"q": NOUL}}).encode())

    assert post(body(TEXT)).status_code == 200
    assert "limit" in error_in(post(body("a" * (5 << 20))), 413)["message"]
    assert "zstd" in error_in(post(body(TEXT)[:-4]), 400)["message"]
    assert "gzip" in error_in(post(b"", "gzip"), 415)["message"]
