"""Loops of tools: the format that a model knows, whether to call, histories and custom tools."""

import dataclasses
import json
import re
from unittest import mock

import pytest
import templates
import tiny
from pytest import approx
from templates import CALLS

from outlines_mlx.chat.tool_prompts import KNOWN_FORMATS

END = "<|im_end|>"
ASKED = [{"role": "user", "content": "Rain in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "parameters": CITY} for name in ("rain", "wind")]


def as_json(name, city):
    return json.dumps({"name": name, "arguments": {"city": city}})


def listed(*calls):
    return f"<tool_call>[{', '.join(as_json(*each) for each in calls)}]</tool_call>"


def made_in(result):
    return [(each.name, *each.arguments.values()) for each in result.tool_calls]


def after_a_call(result="dry", **more):
    function = {"name": "rain", "arguments": '{"city": "Oslo"}'}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}], **more}
    return [*ASKED, call, {"role": "tool", "tool_call_id": "1", "content": result}]


def listing(replies):
    """A model that lists its calls, and is shown results as any other is."""
    ended = {reply + END: share for reply, share in replies.items()}
    format = dataclasses.replace(KNOWN_FORMATS["smollm"], is_single_turn=False)
    with mock.patch.dict(KNOWN_FORMATS, listing=format):
        return templates.actor(tiny.CHATML, ended, tool_format="listing")


@pytest.mark.parametrize(
    ("reply", "sample"),
    [
        (listed(("rain", "Oslo")), '<tool_call>[{"name": "tool_name"'),
        (f"<tool_call>\n{as_json('rain', 'Oslo')}\n</tool_call>", '<tool_call>\n{"name": "tool_n'),
        ('{"name": "rain", "arguments":{"city": "Oslo"}}', 'one line, written as {"name"'),
    ],
)
def test_the_model_is_asked_once_for_the_format_that_it_knows(reply, sample):
    seen = []
    model = templates.actor(tiny.CHATML, lambda chat: seen.append(chat) or {reply + END: 1})
    model.complete("Hello.", max_tokens=1)
    assert not any("<tools>" in chat for chat in seen)
    assert sample in model.render(ASKED, tools=TOOLS)
    seen.clear()
    assert made_in(model.complete(ASKED, tools=TOOLS)) == [("rain", "Oslo")]
    assert all("Oslo" in chat for chat in seen)


def test_a_chosen_format_replaces_the_templates_and_its_tags_stay_tokens():
    tokenizer = templates.tokenizer_for(CALLS["xml"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    model = tiny.actor(lambda text: {}, tokenizer, tool_format="hermes")
    tokens = model.render(after_a_call("<tool_call>"), tools=TOOLS, tokenize=True)
    assert f"<tool_call>\n{as_json('rain', 'Oslo')}\n</tool_call>" in tokenizer.decode(tokens)
    assert tokens.count(tokenizer.convert_tokens_to_ids("<tool_call>")) == 2  # Not the result's.
    with pytest.raises(ValueError, match="one of plain, hermes, smollm, not 'xml'"):
        templates.actor(tiny.CHATML, {}, tool_format="xml")


@pytest.mark.parametrize("chance", [0.36, 0.6])
def test_a_greedy_turn_calls_if_that_is_likelier_than_all_texts(chance):
    texts = dict.fromkeys(["Yes.", "No.", "Maybe."], (1 - chance) / 3)
    model = listing(texts | {listed(("rain", "Oslo")): chance})
    stream = model.stream_tokens(ASKED, tools=TOOLS)
    text, result = "".join(token.text for token in stream), stream.completion
    assert result.call_probability == approx(chance, abs=1e-3)
    assert (text in texts, len(result.tool_calls)) == (chance < 0.5, chance > 0.5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_empty_list_of_calls_leads_to_an_answer(temperature):
    model = listing({"<tool_call>[]</tool_call>": 0.99, "Hello.": 0.01})
    result = model.complete(ASKED, tools=TOOLS, temperature=temperature, seed=0)
    assert (result.text, result.tool_calls) == ("Hello.", ())
    assert result.call_probability < 1e-3


def test_a_call_after_text_is_weighed_against_ending_the_turn():
    replies = {"So\n" + listed(("rain", "Oslo")): 0.4, "So": 0.1, "So a": 0.25, "So, b": 0.25}
    result = listing(replies).complete(ASKED, tools=TOOLS)
    assert (made_in(result), result.call_probability) == ([("rain", "Oslo")], approx(0.8, abs=1e-3))


def test_usage_counts_the_markup_of_calls_up_to_the_limit():
    reply = listed(("rain", "Oslo"), ("wind", "Rome"))
    model = listing({reply: 1})
    count = len(model.mlx_tokenizer.encode(reply))
    whole = model.complete(ASKED, tools=TOOLS, max_tokens=99)
    assert (whole.finish_reason, whole.usage.completion_tokens) == ("stop", count)
    for limit in (3, count // 2, count - 1):
        assert model.complete(ASKED, tools=TOOLS, max_tokens=limit).usage.completion_tokens <= limit


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_the_reasoning_before_a_call_is_shown_again(key):
    block = "{% if m." + key + " %}<think>{{ m." + key + " }}</think>{% endif %}"
    template = CALLS["json"].replace("{{ m.content or '' }}", block + "{{ m.content or '' }}")
    turn = f"<think>hm</think><call>\n{as_json('rain', 'Oslo')}\n</call>"
    model = templates.actor(template, {turn + END: 1})
    message = model.complete(ASKED, tools=TOOLS, thinking=True).to_message()
    assert turn in model.render([*ASKED, message, after_a_call()[-1]], tools=TOOLS)


def test_flaws_of_answers_and_results_are_read_past(model):
    chat = [*ASKED, {"role": "assistant", "content": None}, *after_a_call("dry \ud83c")]
    assert "dry \ufffd" in model.render(chat)
    refusal = "{% if not m.content %}{{ raise_exception('empty') }}{% endif %}{{ m.content }}"
    assert "Oslo" in templates.random_model(templates.chatml(refusal)).render([*chat[:3]])


def test_slips_in_a_tools_schema_are_read_as_they_are_meant(model):
    properties = {
        "required": {"type": "bool", "required": True, "description": None},
        "note": {"type": "dict", "properties": [], "required": False},
    }
    tools = [{"name": "f", "parameters": {"type": "object", "properties": properties}}]
    shown = json.loads(re.search("functions:\n(.*)", model.render(ASKED, tools=tools))[1])
    assert shown["parameters"] == {
        "type": "object",
        "properties": {
            "required": {"type": "boolean"},
            "note": {"type": "object", "properties": {}},
        },
        "required": ["required"],
    }


def custom(syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return [{"type": "custom", "name": "run", "format": format}]


SCRIPT = 'start: "say " TEXT "\\n" "end"\nTEXT: /"[a-c\\\\\']{1,3}"é?/'


@pytest.mark.parametrize("shape", ["json", "xml", "python", "own quotes"])
def test_a_custom_tools_input_follows_its_grammar_in_every_format(shape):
    model, tools = templates.random_model(CALLS[shape]), custom("lark", SCRIPT)
    for seed in range(2):
        options = {"tool_choice": "run", "temperature": 1.5, "seed": seed}
        ((_, text),) = made_in(model.complete(ASKED, tools=tools, **options))
        assert re.fullmatch(r"""say "[a-c\\']{1,3}"é?\nend""", text)


@pytest.mark.parametrize("shape", ["json", "xml"])
def test_a_custom_tools_input_is_what_the_model_writes(shape):
    text = 'print("a\\b")\n\tdone\n'
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "run"}}]}
    turn["tool_calls"][0]["function"]["arguments"] = {"input": text}
    chat = templates.tokenizer_for(CALLS[shape]).apply_chat_template([turn], tokenize=False)
    model = templates.actor(CALLS[shape], {chat.removeprefix("<|im_start|>assistant\n"): 1})
    assert made_in(model.complete(ASKED, tools=custom("regex", "(?s)print.*"))) == [("run", text)]
