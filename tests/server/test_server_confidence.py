"""Automatic tool calls in chat, the confidence of fields, and the options of rankings."""

import json

import forecaster
import pytest
import templates
from pytest import approx
from serving import HELLO, assert_spelt, connect, content_in, schema_format, served

END = "<|im_end|>"
# Token by token, "car" wins.
ODDS = {"car1": 0.3, "car2": 0.3, "dog": 0.4}
PET = {"type": "object", "properties": {"pet": {"enum": list(ODDS)}}, "required": ["pet"]}
TOOLS = [
    {"type": "function", "function": {"name": it, "parameters": PET}} for it in ("buy", "sell")
]


@pytest.fixture(scope="module")
def shop():
    def replies(chat):
        if '"buy"' not in chat:
            return {json.dumps({"pet": pet}) + END: odds for pet, odds in ODDS.items()}
        sale = forecaster.call("sell", {"pet": "dog"})
        return {"No." + END: 0.1, sale + END: 0.3} | {
            f"{forecaster.call('buy', {'pet': pet})}\n{sale}{END}": 0.6 * odds
            for pet, odds in ODDS.items()
        }

    model = templates.actor(templates.CALLS["json"], replies)
    with served(model) as ranking, served(model, rank_fields=False) as plain:
        yield ranking, plain


def functions_in(choice):
    return [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]


def test_automatic_calls_come_with_their_probabilities(shop):
    client, _ = shop
    choice = client.choice(tools=TOOLS, logprobs=True)
    assert functions_in(choice) == [("buy", '{"pet": "dog"}'), ("sell", '{"pet": "dog"}')]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert_spelt(choice["logprobs"]["arguments"], '{"pet": "dog"}' * 2)
    buy, sell = choice["calls"]
    assert [buy["id"], sell["id"]] == [call["id"] for call in choice["message"]["tool_calls"]]
    found = choice["call_probability"], buy["probability"], buy["fields"]["/pet"]["confidence"]
    assert found == approx((0.9, 2 / 3, 0.4), abs=1e-4)
    assert (choice["fields"], choice["ranking"]) == (buy["fields"], buy["ranking"])
    assert client.pieces(tools=TOOLS)[-1]["fields"] == choice["fields"]


def test_openai_rebuilds_several_streamed_calls(shop):
    ask = {"model": "any", "messages": HELLO, "temperature": 0}
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    with connect(shop[0]).chat.completions.stream(**ask, tools=strict) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    made = [(call.function.name, call.function.parsed_arguments) for call in calls]
    assert made == [("buy", {"pet": "dog"}), ("sell", {"pet": "dog"})]


def test_the_choice_of_tools(shop):
    def names(**body):
        return [name for name, _ in functions_in(shop[0].choice(tools=TOOLS, **body))]

    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "sell"}}]}
    assert names(tool_choice={"type": "allowed_tools", "allowed_tools": allowed}) == ["sell"]
    assert names(parallel_tool_calls=False) == ["buy"]
    assert names(response_format=schema_format(PET)) == ["buy", "sell"]


def test_fields_are_ranked_unless_the_request_or_the_server_says_otherwise(shop):
    ranking, plain = shop
    body = {"response_format": schema_format(PET)}
    for choice in (plain.choice(**body), ranking.choice(**body, rank_fields=False)):
        field = choice["fields"]["/pet"]
        assert field["value"].startswith("car") and "alternatives" not in field
        assert field["confidence"] == approx(0.3, abs=1e-4)
    for choice in (plain.choice(**body, rank_fields=True), ranking.choice(**body)):
        field = choice["fields"]["/pet"]
        assert (field["value"], field["confidence"]) == ("dog", approx(0.4, abs=1e-4))
        shares = {each["value"]: each["probability"] for each in field["alternatives"]}
        assert shares == approx(ODDS, abs=1e-4)
    assert content_in(ranking.pieces(**body)) == '{"pet": "dog"}'
    assert "fields" not in ranking.choice(rank_fields=True)


@pytest.mark.parametrize(
    "options",
    [{"by": "token_mean"}, {"end": False}, {"prior": {"red wine": -9, "a": 0}}, {"prior": "N/A"}],
)
def test_a_ranking_takes_the_options_of_the_library(client, model, options):
    choices = ["red wine", "a"]
    expected = model.rank(HELLO, choices, **options).probabilities
    assert expected != approx(model.rank(HELLO, choices).probabilities, rel=0.01, abs=0)
    candidates = client.choice(guided_choice=choices, **options)["ranking"]["candidates"]
    assert {it["text"]: it["probability"] for it in candidates} == approx(expected, rel=1e-3, abs=0)
    assert "choices only" in client.refusal(**options)["message"]
