"""An answer starts where the template starts it, in every shape of format and every call."""

import itertools
import math

import pytest
import templates
import tiny
from outlines.types import Regex
from templates import BLOCK, CHANNELS, EFFORT, PLAIN, REASONING, SEVERAL, SPACED, SWITCHED, TOOLS

import outlines_mlx
from outlines_mlx import PromptError

ODDS = {"yes": 0.9, "no": 0.05}
ELSEWHERE = {"yes": 0.001, "no": 0.002}
CHAT = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Well?"},
]
ON = {"enable_thinking": True, "thinking": True, "deep_reasoning": True}


def own_ids(model, messages, text, thought=None, **variables):
    """What the template renders up to the end of the answer `text`."""
    answer = {"role": "assistant", "content": text}
    answer |= dict.fromkeys(["reasoning", "reasoning_content", "thinking"], thought)
    tokenizer = model.mlx_tokenizer
    whole = tokenizer.apply_chat_template([*messages, answer], tokenize=False, **variables)
    return tokenizer.encode(whole[: whole.rindex(text) + len(text)])


def true_logprob(model, ids, count):
    logprobs = tiny.reference_logprobs(model, ids)
    return sum(logprobs[at - 1, ids[at]] for at in range(len(ids) - count, len(ids)))


@pytest.mark.parametrize("messages", [CHAT[-1:], CHAT], ids=["one turn", "several"])
@pytest.mark.parametrize("template", [*REASONING.values(), SPACED], ids=[*REASONING, "spaced"])
def test_every_call_answers_after_the_templates_own_ids(template, messages):
    model = templates.random_model(template)
    ids = own_ids(model, messages, "red")
    for result in (
        model.rank(messages, ["red", "blue"])["red"].completion,
        model.score("red", prompt=messages),
        model.search(messages, Regex("red|blue"), k=2)["red"].completion,
        model.complete(messages, Regex("red[0-9]")),
    ):
        tokens = [token for token in result.tokens if token.offset < 3]
        assert model.render(messages, tokenize=True) + [token.id for token in tokens] == ids
        logprob = sum(token.logprob for token in tokens)
        assert logprob == pytest.approx(true_logprob(model, ids, len(tokens)), abs=1e-3)


@pytest.mark.parametrize("messages", [CHAT[-1:], CHAT], ids=["one turn", "several"])
@pytest.mark.parametrize("shape", sorted(REASONING.keys() - {"switched"}))
def test_a_block_is_closed_at_its_budget_as_the_template_closes_it(shape, messages):
    model = templates.random_model(REASONING[shape])
    (letter,) = model.mlx_tokenizer.encode("q")
    ranking = model.rank(messages, ["red", "blue"], thinking=3, logit_bias={letter: 99})
    result = ranking["red"].completion
    variables = ON | ({"reasoning_effort": "high"} if shape == "effort" else {})
    ids = own_ids(model, messages, "red", "qqq", **variables)
    assert result.reasoning == "qqq"
    assert result.usage.prompt_tokens + result.usage.completion_tokens == len(ids)
    logprob = sum(token.logprob for token in result.tokens)
    assert logprob == pytest.approx(true_logprob(model, ids, len(result.tokens)), abs=1e-3)


def test_the_answer_is_the_final_channel():
    ends = {word: {"<|end|>": 0.6, "<|return|>": 0.3} for word in ODDS}
    model = templates.toy(CHANNELS, {"<|message|>": ODDS, "*": ELSEWHERE} | ends)
    assert model.rank("?", ["yes", "no"]).best.probability == pytest.approx(0.9 / 0.95, rel=1e-4)
    stream = model.stream_tokens("?")
    assert [token.text for token in stream] == ["yes"]
    assert stream.completion.end.logprob == pytest.approx(math.log(0.3), rel=1e-4)
    result = model.complete("?", thinking=True)
    assert (result.reasoning, result.text) == ("yes", "yes")
    rendered = model.mlx_tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], tokenize=False, add_generation_prompt=True
    )
    expected = rendered + "<|channel|>final<|message|>"
    assert model.render(rendered, chat=False) == model.render("?") == expected


@pytest.mark.parametrize("shape", templates.HEADED)
def test_the_header_of_an_answer_follows_an_empty_block(shape):
    table = {"<|message|>": ODDS, "<think>": {"hm": 0.9}, "hm": {"</think>": 0.9}, "*": ELSEWHERE}
    table |= {"\n": {"hm": 0.9}} | {word: {"<|im_end|>": 0.9} for word in ODDS}
    model = templates.toy(templates.HEADED[shape], table)
    assert model.render(CHAT).endswith("assistant\n<think></think><|message|>")
    assert model.render("?", thinking=True).count("think>") == 1
    for thinking in (False, True):
        best = model.rank("?", ["yes", "no"], thinking=thinking).best
        assert best.probability == pytest.approx(0.9 / 0.95, rel=1e-4)
        assert model.complete("?", thinking=thinking).text == "yes"


def test_the_header_of_an_answer_follows_a_block_that_is_always_opened():
    model = templates.toy(templates.chatml("<|message|>{{ m.content }}{#</think>#}", "<think>"), {})
    assert model.render("?").endswith("assistant\n<think></think><|message|>")


def test_a_call_does_not_repeat_the_empty_block_of_the_generation_prompt():
    turn = (
        "{% for c in m.tool_calls or [] %}<think></think><call>{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}</call>{% else %}<|message|>{{ m.content }}{% endfor %}"
    )
    template = templates.chatml(turn, "<think></think>")
    script = tiny.replying("assistant\n<think></think>", {"<call>ping{}</call><|im_end|>": 0.9})
    model = tiny.actor(script, templates.tokenizer_for(template))
    tool = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
    result = model.complete("?", tools=[{"type": "function", "function": tool}])
    assert [call.name for call in result.tool_calls] == ["ping"]
    assert result.call_probability > 0.99


def test_the_header_follows_an_empty_block_whose_markers_are_unknown():
    template = templates.chatml("<|message|>{{ m.content }}", "<|start|><|end|>")
    assert templates.toy(template, {}).render("?").endswith("<|start|><|end|><|message|>")


def test_the_answer_follows_the_line_breaks_after_a_block():
    table = {"\n": {"hm.": 0.9}, "hm.": {"</think>": 0.9}, "\n\n": ODDS, "*": ELSEWHERE}
    model = templates.toy(BLOCK, table | {word: {"<|im_end|>": 0.9} for word in ODDS})
    best = model.rank("?", ["yes", "no"], thinking=True).best
    assert best.probability == pytest.approx(0.9 / 0.95, rel=1e-4)
    result = model.complete("?", thinking=True)
    assert (result.reasoning, result.text) == ("hm.", "yes")


def test_the_model_chooses_the_whitespace_that_its_template_does_not_show():
    table = {"\n": {"hm": 0.9}, "hm": {"</think>": 0.9}, "</think>": {"\n\n": 0.9, "no": 0.01}}
    table |= {"\n\n": ODDS, "*": {"<|im_end|>": 0.9}}
    model = templates.toy(templates.chatml("{{ m.content }}", "<think>\n{# </think> #}"), table)
    assert model.rank("?", ["yes", "no"], thinking=True).best.value == "yes"
    assert model.complete("?", thinking=True).text == "yes"


def test_a_space_before_the_answer_is_in_its_first_token():
    table = {"[/INST]": {" soup": 0.9, "pie": 0.002, " 7": 0.001}, "*": {"<end>": 0.9}}
    model = templates.toy(SPACED, table)
    for result in (
        model.complete("?"),
        model.complete("?", Regex("[a-z]+")),
        model.search("?", Regex("[a-z]+"), k=1).best.completion,
        model.search("?", Regex("soup|pie"), k=1).best.completion,
    ):
        assert [(token.text, token.bytes) for token in result.tokens] == [("soup", b" soup")]
        assert result.logprob == pytest.approx(math.log(0.81), rel=1e-4)
    assert [token.bytes for token in model.complete("?", Regex(" [a-z]+")).tokens] == [b" soup"]


@pytest.mark.parametrize(
    ("template", "off", "on"),
    [
        (SWITCHED, "assistant\n</think>", "assistant\n<think>"),
        (SEVERAL, "assistant\n", "assistant\n<|channel>thought\n"),
        (PLAIN, "assistant\n", "assistant\n<mull>"),
        (EFFORT, "assistant\n", "assistant\n[THINK]"),
        (SWITCHED.replace("if thinking", "if not no_think"), "\n</think>", "\n<think>"),
        (SWITCHED.replace("think>", "idea>"), "assistant\n</idea>", "assistant\n<idea>"),
    ],
)
def test_the_switch_is_found_whatever_its_name(template, off, on):
    model = templates.random_model(template)
    assert model.render("?").endswith(off)
    assert model.render("?", thinking=True).endswith(on)
    assert model.complete("?", int, thinking=2, max_tokens=2).reasoning is not None


@pytest.mark.parametrize("thinking", [False, True])
def test_markers_of_plain_text_stay_out_of_the_stream(thinking):
    chain = ["\n", "<mul", "l>", "hm</mu", "ll>", "x", "<end>"]
    table = {word: {after: 0.9} for word, after in itertools.pairwise(chain)}
    model = templates.toy(PLAIN.replace("</mull>\n", "</mull>"), table)
    stream = model.stream_tokens("?", thinking=thinking)
    assert [token.text for token in stream] == ["x"]
    assert stream.completion.reasoning == "hm"


def test_text_that_only_starts_like_a_marker_is_kept():
    model = templates.toy(PLAIN, {"\n": {"<mu": 0.9}, "<mu": {"d>": 0.9}, "*": {"<end>": 0.9}})
    assert "".join(model.stream("?")) == "<mud>"
    assert "".join(model.stream("?", max_tokens=1)) == "<mu"


def test_a_stray_marker_is_passed_over_and_the_text_keeps_its_probability():
    table = {"\n\n": {"a": 0.9}, "a": {"</think>": 0.5, "<think>": 0.3, "b": 0.1}}
    result = templates.toy(BLOCK, table | {"b": {"<end>": 0.9}}).complete("?")
    assert result.text == "ab"
    assert result.tokens[1].probability == pytest.approx(0.1, rel=1e-4)


def test_a_closing_tag_of_plain_text_ends_the_answer():
    template = templates.chatml("<reply>{{ m.content }}</reply>")
    model = templates.toy(template, {"<reply>": {"a": 0.9}, "a": {"</reply>": 0.9}})
    result = model.complete("?")
    assert (result.text, result.finish_reason, result.stop_string) == ("a", "stop", None)


def test_reasoning_markers_override_the_template():
    table = {"Thought:": {"hm": 0.9}, "hm": {"Answer:": 0.9}, "Answer:": {" yes": 0.9, "no": 0.01}}
    table |= {"*": {"<end>": 0.9}}
    model = templates.toy(tiny.CHATML, table, reasoning_markers=("Thought:", "Answer:"))
    result = model.complete("?", thinking=True)
    assert (result.reasoning, result.text) == ("hm", "yes")
    assert model.rank("?", ["yes", "no"], thinking=True).best.value == "yes"
    for bad in ("<think>", ("a", ""), ("a", "b", "c")):
        with pytest.raises(ValueError, match="two texts"):
            templates.toy(tiny.CHATML, table, reasoning_markers=bad)


def test_template_kwargs_reach_the_template_in_every_call():
    model = templates.random_model(CHANNELS)
    given = {"template_kwargs": {"reasoning_effort": "low<|end|>"}}
    ids = model.render("?", tokenize=True, **given)
    assert model.render("?", **given).startswith("Effort: low<|end|><|start|>")
    assert ids.count(model.mlx_tokenizer.convert_tokens_to_ids("<|end|>")) == 1
    for result in (
        model.complete("?", max_tokens=1, **given),
        model.rank("?", ["a", "b"], **given),
        model.score("a", prompt="?", **given),
        model.search("?", Regex("a|b"), k=1, **given),
        outlines_mlx.generate.choice(model, ["a", "b"]).rank("?", **given),
    ):
        assert result.usage.prompt_tokens == len(ids)


def test_the_templates_own_switch_means_thinking():
    model, on = templates.random_model(SWITCHED), {"template_kwargs": {"thinking": True}}
    assert model.render("?", **on) == model.render("?", thinking=True)
    with pytest.raises(ValueError, match="switch it on"):
        model.complete("?", thinking=False, **on)
    with pytest.raises(ValueError, match="switch it off"):
        model.complete("?", thinking=True, template_kwargs={"thinking": False})


def test_template_kwargs_without_effect_are_never_silent(model):
    with pytest.warns(UserWarning, match="no variable 'colour'"):
        model.render("?", template_kwargs={"colour": "red"})
    with pytest.raises(ValueError, match="cannot set tokenize"):
        model.render("?", template_kwargs={"tokenize": True})
    for prompt, options in [("?", {"chat": False}), ([5, 6], {})]:
        with pytest.raises(PromptError, match="template_kwargs"):
            model.render(prompt, template_kwargs={"role": 1}, **options)


def test_the_format_of_a_call_is_read():
    def read(template):
        return templates.random_model(template)._encoder.format.tools

    tools = read(templates.CALLS["json"])
    assert (tools.opening, tools.middle) == ('<call>\n{"name": "', ('", "arguments": ',))
    assert (tools.more, tools.ending) == ("}\n</call>\n" + tools.opening, "}\n</call><|im_end|>\n")
    assert tools.lists_tools and not tools.syntax.members
    assert read(templates.CALLS["bare json"]).more is None
    assert read(templates.CALLS["xml"]).syntax.members.between == "\n<parameter="
    assert read(BLOCK) is None
    assert read(TOOLS) is None  # Nothing shows where one of its strings ends.


def test_ids_of_calls_are_fitted_to_a_template_that_is_strict_about_them():
    check = "{{ raise_exception('nine') if call.id | length != 9 }}"
    model = templates.random_model(templates.with_calls(check + "<call>{{ f | tojson }}"))
    call = {"id": "call_1", "function": {"name": "f", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "done"},
    ]
    assert '<call>{"name": "f"' in model.render(chat)
