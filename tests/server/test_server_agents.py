"""What agents send: histories with flaws, pictures in results, custom tools and namespaces."""

import json
import re

import forecaster
import pytest
import templates
from serving import HELLO, THINK, connect, served, served_toy

CALL = {"id": "1", "type": "function", "function": {"name": "ring", "arguments": "{}"}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "rung"}


def shown(client, **body):
    data = json.dumps(body)  # With its escapes, as most clients send it.
    reply = client.http.post(
        "/tokenize", content=data, headers={"content-type": "application/json"}
    )
    assert reply.status_code == 200, reply.text
    return client.http.post("/detokenize", json={"tokens": reply.json()["tokens"]}).json()["prompt"]


@pytest.mark.parametrize(
    ("turns", "text"),
    [
        ([{"role": "assistant", "content": None}], "assistant\n<|im_end|>"),
        (
            [CALLED, RESULT | {"content": "cut \ud83c, whole 🌧, \\ud83c"}],
            "\ufffd, whole 🌧, \\ud83c",
        ),
        ([CALLED, RESULT | {"content": None}], "Result of ring"),
        ([RESULT], "Result of a tool: rung"),
        ([CALLED], '"ring"'),
        ([CALLED | {"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}], '"a": 1'),
        ([{"role": "assistant", "content": "hi", "id": "m1", "timestamp": 7, "audio": None}], "hi"),
        ([CALLED, RESULT | {"content": [{"type": "image_url", "image_url": "a"}]}], "cannot see"),
    ],
)
def test_a_flaw_in_a_history_is_read_past(client, turns, text):
    assert text in shown(client, messages=[*HELLO, *turns, *HELLO])


def test_content_that_cannot_be_shown_is_refused(client):
    error = client.refusal(messages=[HELLO[0] | {"images": ["aGk="]}])
    assert "use image_url parts" in error["message"]


def test_reasoning_is_kept_within_a_loop_by_both_formats():
    block = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
    template = templates.CALLS["json"].replace("{{ m.content or", block + "{{ m.content or")
    items = [
        *HELLO,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "1", "output": "rung"},
    ]
    seen = []
    with served(templates.actor(template, lambda chat: seen.append(chat) or {})) as client:
        prompt = shown(client, messages=[*HELLO, CALLED | {"reasoning_content": "hm"}, RESULT])
        connect(client).responses.create(model="any", input=items, max_output_tokens=1)
    assert "<think>hm</think><call>" in prompt and prompt.startswith(seen[-1])


@pytest.mark.parametrize("effort", ["none", "low"])
def test_reasoning_never_counts_past_the_limit(effort):
    table = {">": {"<think>": 0.9}, "*": {"a": 0.9}}
    with served_toy(table, control=THINK) as client:
        for limit in (1, 2, 4):
            usage = client.ask(reasoning_effort=effort, max_tokens=limit)["usage"]
            assert usage["completion_tokens"] == limit


def test_a_custom_tool_in_a_namespace_is_masked_and_can_be_sent_back():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "ls " /[a-z]+/ "\\n"'}
    members = [
        {"type": "custom", "name": "run", "format": grammar},
        {"type": "function", "name": "wait", "parameters": None},
    ]
    tools = [{"type": "namespace", "name": "shell", "description": "A shell.", "tools": members}]
    wrong, right = (forecaster.call("shell.run", {"input": it}) for it in ("rm a\n", "ls a\n"))

    def replies(chat):
        is_done = right in chat and "a.txt" in chat
        return {"Done.<|im_end|>": 1} if is_done else {wrong: 0.9, right + "<|im_end|>": 0.1}

    with served(templates.actor(templates.CALLS["json"], replies)) as client:
        sdk, ask = connect(client).responses, {"model": "any", "tools": tools}
        (call,) = sdk.create(**ask, input=HELLO).output
        assert (call.type, call.namespace, call.name) == ("custom_tool_call", "shell", "run")
        with sdk.stream(
            **ask, input=HELLO, tool_choice={"type": "custom", "name": "run"}
        ) as stream:
            deltas = [it.delta for it in stream if it.type.endswith("custom_tool_call_input.delta")]
        assert call.input == "".join(deltas) == "ls a\n"
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "a.txt"}
        assert sdk.create(**ask, input=[*HELLO, call, result]).output_text == "Done."


def test_the_server_finds_the_format_as_the_library_does():
    def knowing():
        reply = '<tool_call>[{"name": "ring", "arguments": {}}]</tool_call><|im_end|>'
        return templates.actor(templates.chatml("{{ m.content }}"), {reply: 1})

    tools = [{"type": "function", "function": {"name": "ring"}}]
    with served(knowing()) as client:
        prompt = shown(client, messages=HELLO, tools=tools)
        assert client.choice(tools=tools)["finish_reason"] == "tool_calls"
    assert prompt == knowing().render(HELLO, tools=tools) and re.search(r"<tool_call>\[", prompt)
