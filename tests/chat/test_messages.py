"""The model sees every message, whatever roles its template has."""

import pytest
import templates
import tiny
from hypothesis import given
from hypothesis import strategies as st

from outlines_mlx import PromptError

TURNS = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def showing(condition, otherwise=""):
    body = f"{{% if {condition} %}}{TURNS}{{% else %}}{otherwise}{{% endif %}}"
    return "{% for m in messages %}" + body + PROMPT


FIRST_SYSTEM = "m.role in ['user', 'assistant'] or (loop.first and m.role == 'system')"
REFUSE = "{{ raise_exception('not so') }}"
PICKY = {
    "drops": showing(FIRST_SYSTEM),
    "raises": showing(FIRST_SYSTEM, REFUSE),
    "alternates": showing("m.role == loop.cycle('user', 'assistant')", REFUSE),
    "parts": tiny.CHATML.replace("m.content", "m.content[0].text"),
    "tools": templates.TOOLS,
}
MODELS = {name: templates.toy(template, {"*": {}}) for name, template in PICKY.items()}


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return [
        *chat(("user", "Rain?")),
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "dry"},
    ]


@pytest.mark.parametrize("kind", ["drops", "raises"])
def test_two_instructions_become_one_system_message(kind):
    text = MODELS[kind].render(chat(("system", "A"), ("developer", "B"), ("user", "C")))
    assert text.startswith("<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>")


def test_a_template_that_has_a_role_keeps_it():
    model = templates.toy(showing("m.role in ['system', 'developer', 'user']"), {"*": {}})
    assert "<|im_start|>developer\nB" in model.render(chat(("developer", "B"), ("user", "C")))


@given(
    st.sampled_from(sorted(PICKY)),
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", "critic"])),
)
def test_every_message_is_shown_in_its_order(kind, roles):
    messages = chat(*((role, f"<{index}>") for index, role in enumerate([*roles, "user"])))
    text = MODELS[kind].render(messages)
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places)


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}])
def test_arguments_come_as_the_template_wants_them(arguments):
    assert "<call>weather city=Oslo</call>" in MODELS["tools"].render(call(arguments))
    for use in ("'' + c.function.arguments", "c.function.arguments"):
        answer = "{% for c in m.tool_calls %}<call>{{ " + use + " }}{% endfor %}"
        model = templates.toy(templates.chatml(answer), {"*": {}})
        assert '<call>{"city": "Oslo"}<|im_end|>' in model.render(call(arguments))
    plain = MODELS["drops"].render(call(arguments))
    assert '{"name": "weather", "arguments":{"city": "Oslo"}}' in plain
    assert "user\nResult of weather: dry" in plain


def test_arguments_that_are_no_json_are_still_shown():
    assert '"arguments":{"city": "Os}' in MODELS["tools"].render(call('{"city": "Os'))


def test_a_message_without_any_place_is_refused():
    model = templates.toy(showing("m.role != 'assistant'"), {"*": {}})
    with pytest.raises(PromptError, match="message 1, of the role 'assistant'"):
        model.render(chat(("user", "A"), ("assistant", "B"), ("user", "C")))
    with pytest.raises(PromptError, match="tool call of message 0"):
        model.render([{"role": "assistant", "tool_calls": [{"id": "1"}]}])
