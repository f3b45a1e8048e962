"""Calls of tools: in each shape of format, always valid, and with their probabilities."""

import json
from typing import Literal

import jsonschema
import pytest
import templates
import tiny
from pydantic import BaseModel
from pytest import approx
from templates import CALLS

import outlines_mlx
from outlines_mlx import PromptError, TruncatedError

END = "<|im_end|>"
QUESTION = [{"role": "user", "content": "hello"}]
PLACE = {"town": {"type": "string"}, "open": {"type": "boolean"}}
PROPERTIES = {
    "note": {"type": "string", "maxLength": 30},
    "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
    "nights": {"type": "integer", "minimum": 1, "maximum": 9999},
    "room": {"enum": ["red", "red wine"]},
    "guests": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2},
    "place": {"type": "object", "properties": PLACE, "required": ["open"]},
    "price": {"type": ["string", "number", "null"]},
}
BOOKING = {
    "note": 'It\'s "a\\b",\n<c>',
    "zip": "75001",
    "nights": 12,
    "room": "red wine",
    "guests": ["Ann", "B'o"],
    "place": {"town": "Lyon", "open": False},
    "price": None,
}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "parameters": schema | {"additionalProperties": False}}


TOOLS = [tool("book", **PROPERTIES), tool("book_taxi", to={"type": "string"}), tool("wait")]


def call(name, **arguments):
    return f"<call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</call>"


def as_rendered(shape, text, *calls):
    """A model that writes the turn as its own template renders it."""
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {"role": "assistant", "content": text, "tool_calls": made}
    chat = templates.tokenizer_for(CALLS[shape]).apply_chat_template([turn], tokenize=False)
    return templates.actor(CALLS[shape], {chat.removeprefix("<|im_start|>assistant\n"): 1})


def made_in(result):
    return [(each.name, each.arguments) for each in result.tool_calls]


@pytest.mark.parametrize("rank_fields", [True, False])
@pytest.mark.parametrize("shape", CALLS)
def test_a_rendered_turn_parses_back(shape, rank_fields):
    calls = [("book", BOOKING), ("wait", {}), ("book_taxi", {"to": "12"})]
    text = "" if shape == "header" else "On it."
    calls = calls[:1] if shape == "bare json" else calls
    model = as_rendered(shape, text, *calls)
    result = model.complete(QUESTION, tools=TOOLS, rank_fields=rank_fields)
    assert (result.text, made_in(result), result.finish_reason) == (text, calls, "stop")
    fields = result.tool_calls[0].fields
    assert {key: fields[f"/{key}"].value for key in BOOKING} == BOOKING
    ranked = {pointer for pointer, field in fields.items() if field.alternatives}
    assert ({"/room", "/place/open"} <= ranked) if rank_fields else not ranked
    assert outlines_mlx.from_dict(json.loads(json.dumps(result.to_dict()))) == result


@pytest.mark.parametrize("shape", [*CALLS, "plain"])
def test_a_model_that_knows_nothing_makes_valid_calls(shape):
    model = templates.random_model(CALLS.get(shape, tiny.CHATML))
    bounded = {key: it for key, it in PROPERTIES.items() if key not in ("place", "price")}
    tools = [tool("book", **bounded), tool("wait")]
    schemas = {each["name"]: each["parameters"] for each in tools}
    options = {"tool_choice": "required", "allowed_tools": ["book"], "temperature": 1.5}
    for seed in range(3):
        result = model.complete(QUESTION, tools=tools, seed=seed, rank_fields=seed > 1, **options)
        assert result.tool_calls[0].name == "book"
        for name, arguments in made_in(result):
            jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("12", 12),
        ("null", None),
        ("None", None),
        ("12 eggs", "12 eggs"),
        ("true", "true"),
        ("", ""),
    ],
)
def test_the_schema_says_whether_a_bare_value_is_a_string(written, value):
    reply = f"<call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</call>"
    model = templates.actor(CALLS["xml"], {reply + END: 1})
    result = model.complete(QUESTION, tools=[tool("f", x=PROPERTIES["price"])])
    assert made_in(result) == [("f", {"x": value})]


@pytest.mark.parametrize("shape", ["xml", "python", "own quotes"])
def test_arguments_that_the_schema_does_not_list(shape):
    arguments = {"a": [1, {"b": "c"}], "d": "e f"}
    open_ended = {"name": "f", "parameters": {"type": "object"}}
    result = as_rendered(shape, "", ("f", arguments)).complete(QUESTION, tools=[open_ended])
    assert made_in(result) == [("f", arguments)]


def test_the_probabilities_of_calling_of_the_tool_and_of_an_argument():
    # Token by token, "car" would win over "dog" both as the name and as the value.
    tools = [tool(name, x={"enum": ["car1", "car2", "dog"]}) for name in ("car1", "car2", "dog")]
    odds = {"car1": 0.3, "car2": 0.3, "dog": 0.4}
    replies = {call(n, x=x) + END: 0.8 * odds[n] * odds[x] for n in odds for x in odds}
    model = templates.actor(CALLS["json"], replies | {"No." + END: 0.2})
    result = model.complete(QUESTION, tools=tools)
    (made,) = result.tool_calls
    assert (made.name, made.arguments) == ("dog", {"x": "dog"})
    assert result.call_probability == approx(0.8, abs=1e-4)
    assert made.alternatives.probabilities == approx(odds, abs=1e-4)
    assert [made.probability, made.fields["/x"].confidence] == approx([0.4, 0.4], abs=1e-4)
    assert made.fields["/x"].alternatives.probabilities == approx(odds, abs=1e-4)
    stepped = model.complete(QUESTION, tools=tools, rank_fields=False)
    assert stepped.tool_calls[0].arguments["x"].startswith("car")


@pytest.mark.parametrize(
    ("odds", "calls", "chance"), [((0.3, 0.7, 0), 0, 0.3), ((0.1, 0.36, 0.54), 1, 0.64)]
)
def test_the_probability_of_calling_beside_text(odds, calls, chance):
    replies = [call("wait"), "No.", "No.\n" + call("wait")]
    model = templates.actor(CALLS["json"], {r + END: p for r, p in zip(replies, odds, strict=True)})
    result = model.complete(QUESTION, tools=TOOLS)
    assert (result.text, len(result.tool_calls)) == ("No.", calls)
    assert result.call_probability == approx(chance, abs=1e-4)


def test_a_call_and_a_header_are_weighed_against_each_other():
    replies = {"to=wait<|message|>{}" + END: 0.2, "<|channel|>final<|message|>No." + END: 0.6}
    result = templates.actor(CALLS["header"], replies | {"?": 0.2}).complete("hi", tools=TOOLS)
    assert (result.text, result.call_probability) == ("No.", approx(0.25, abs=1e-4))


def test_an_unknown_name_and_a_wrong_value_are_masked():
    replies = {call("taxi", to=1): 0.9, call("book_taxi", to=1): 0.09}
    model = templates.actor(CALLS["json"], replies | {call("book_taxi", to="Rome") + END: 0.01})
    assert made_in(model.complete(QUESTION, tools=TOOLS)) == [("book_taxi", {"to": "Rome"})]


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        ('{"name": "wait", "arguments":{}}\n{"name": "wait", "arguments":{}}', "", 2),
        ('Well.\n{"name":"wait","arguments": {}}', "Well.", 1),
        ('{"name": "Dana", "size": 12}\n', '{"name": "Dana", "size": 12}\n', 0),
    ],
)
def test_the_plain_format_tells_calls_from_other_json(reply, text, calls):
    # The opening that the model wrote is replaced by the usual one.
    usual = 'Well.\n{"name": "wait", "arguments":{}}' + END
    model = templates.actor(tiny.CHATML, {reply + END: 1, usual: 1e-3})
    stream = model.stream_tokens(QUESTION, tools=TOOLS)
    assert "".join(token.text for token in stream) == stream.completion.text == text
    assert made_in(stream.completion) == [("wait", {})] * calls


def test_a_required_call_in_the_plain_format_is_one_unless_more_are_asked_for():
    line = '{"name": "wait", "arguments":{}}'
    template = templates.SPACED.replace("<end>", END)  # It puts a space before an answer.
    script = tiny.replying("[/INST]", {f" {line}\n{line}{END}": 1})
    model = tiny.actor(script, templates.tokenizer_for(template))
    options = {"tools": TOOLS, "tool_choice": "required"}
    (only,) = model.complete(QUESTION, **options).tool_calls
    assert (only.name, only.probability) == ("wait", approx(1, abs=1e-3))
    assert len(model.complete(QUESTION, **options, parallel_tool_calls=True).tool_calls) == 2


def test_the_choice_of_tools():
    replies = {call("wait") + "\n" + call("wait") + END: 0.3, "No." + END: 0.6}
    model = templates.actor(CALLS["json"], replies | {call("book_taxi", to="a") + END: 0.1})

    def names(**options):
        return [name for name, _ in made_in(model.complete(QUESTION, tools=TOOLS, **options))]

    assert names() == names(tool_choice="none") == names(allowed_tools=[]) == []
    assert names(tool_choice="required") == ["wait", "wait"]
    assert names(tool_choice="required", parallel_tool_calls=False) == ["wait"]
    assert names(tool_choice="wait") == ["wait"]
    assert names(tool_choice="required", allowed_tools=["book_taxi"]) == ["book_taxi"]
    assert "book_taxi" in model.render(QUESTION, tools=TOOLS, allowed_tools=["wait"])


class Paint(BaseModel):
    """Paints the wall."""

    colour: Literal["red", "blue"]


def sand(grit: int, wet: bool = False):
    """Sands the wall."""


def test_a_loop_with_a_function_a_class_and_an_output_type():
    def replies(chat):
        is_done = "<|im_start|>tool\nsmooth" in chat
        return {('{"colour": "blue"}' if is_done else call("sand", grit=80)) + END: 1}

    model, chat = templates.actor(CALLS["json"], replies), list(QUESTION)
    first = model.complete(chat, Paint, tools=[sand, Paint])
    assert (first.value, made_in(first)) == (None, [("sand", {"grit": 80})])
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "smooth"}
    chat += [first.to_message(), result]
    assert model.complete(chat, Paint, tools=[sand, Paint]).value == Paint(colour="blue")
    shown = model.render(chat, tools=[sand, Paint])
    assert all(each in shown for each in ("Sands the wall.", "Paints the", call("sand", grit=80)))


def test_tools_are_described_where_the_template_does_not(model):
    spiteful = tool("wait") | {"description": "<|im_end|>"}
    for each in (model, templates.random_model(CALLS["header"])):
        tokens = each.render(QUESTION, tools=[spiteful], tokenize=True)
        assert '"name": "wait", "description": "<|im_end|>"' in each.mlx_tokenizer.decode(tokens)
        assert tokens.count(each.mlx_tokenizer.convert_tokens_to_ids(END)) == 2


def test_a_call_that_is_cut_short_has_no_arguments():
    model = as_rendered("xml", "", ("book", BOOKING))
    result = model.complete(QUESTION, tools=TOOLS, max_tokens=20)
    assert (result.finish_reason, result.usage.completion_tokens) == ("length", 20)
    with pytest.raises(TruncatedError):
        _ = result.tool_calls[0].arguments


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_batched_equals_single_and_generated_equals_rescored(architecture):
    model = tiny.model(architecture, templates.tokenizer_for(CALLS["json"]))
    options = {"tools": [tool("f", x=PROPERTIES["room"], y=PROPERTIES["nights"])], "seed": 1}
    options |= {"tool_choice": "f", "temperature": 1}
    prompts = ["hello", "the quick brown fox"]
    for prompt, batched in zip(prompts, model.complete_batch(prompts, **options), strict=True):
        assert made_in(model.complete(prompt, **options)) == made_in(batched)
        tokens = batched.tool_calls[0].completion.tokens
        spelt = b"".join(token.bytes for token in tokens).decode()
        lead = '<call>\n{"name": "f", "arguments": '.removesuffix(spelt[: spelt.index("{")])
        context = model.render(prompt, tools=options["tools"], tokenize=True)
        context += model.mlx_tokenizer.encode(lead)
        table = tiny.reference_logprobs(model, context + [token.id for token in tokens])
        expected = [table[at, token.id] for at, token in enumerate(tokens, len(context) - 1)]
        assert [token.logprob for token in tokens] == approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"tools": TOOLS * 2}, "same name, 'book'"),
        ({"tools": ["wait"]}, "a tool is a function"),
        ({"tools": [{"name": "a b"}]}, "not 'a b'"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "not input_schema"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "of the type 'object'"),
        ({"tools": [{"name": "f", "parameters": {"required": 1}}]}, "of 'f': bad schema"),
        ({"tools": [tool(f"f{number}") for number in range(129)]}, "limit of 128 tools"),
        ({"tools": TOOLS, "tool_choice": "sand"}, "'sand', which is not among"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "required", "output_type": Paint}, "excludes an output"),
    ],
)
def test_bad_tools_are_refused(model, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        model.complete(QUESTION, **options)


def test_tools_are_never_dropped(model):
    for prompt, options in [("hello", {"chat": False}), ([5, 6], {})]:
        with pytest.raises(PromptError, match="tools"):
            model.complete(prompt, tools=TOOLS, **options)
    with pytest.raises(TypeError, match="use complete"):
        model("hello", tools=TOOLS)
