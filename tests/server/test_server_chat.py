"""/v1/chat/completions."""

import functools
import itertools
import json
import math

import pytest
import templates
import tiny
from outlines.types import Regex
from serving import (
    HELLO,
    THINK,
    assert_spelt,
    content_in,
    entries_in,
    schema_format,
    served,
    served_toy,
)

from outlines_mlx.options import Options

approx = functools.partial(pytest.approx, abs=1e-4)  # The network works in float32.

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.mark.parametrize(
    ("fields", "output_type", "options"),
    [
        ({}, None, {}),
        ({"temperature": None, "seed": 3}, None, {"temperature": 1.0, "seed": 3}),
        ({"temperature": 0.7, "top_p": 0.8, "top_k": 9, "min_p": 0.1, "seed": 5}, None, None),
        ({"temperature": 2, "top_p": 0}, None, {}),
        ({"logit_bias": {"70": 4}}, None, {"logit_bias": {70: 4}}),
        ({"response_format": schema_format(FLAG)}, FLAG, {}),
        ({"response_format": {"type": "json_object"}}, dict, {}),
        ({"structured_outputs": {"regex": r"\d{3}"}}, Regex(r"\d{3}"), {}),
        ({"structured_outputs": {"choice": ["red wine", "blue"]}}, ["red wine", "blue"], {}),
    ],
)
def test_server_equals_library_and_stream_equals_whole(client, model, fields, output_type, options):
    options = fields if options is None else options
    expected = model.complete(HELLO, output_type, max_tokens=12, top_logprobs=3, **options)
    body = {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, **fields}
    reply, pieces = client.ask(**body), client.pieces(**body)
    (choice,) = reply["choices"]

    assert choice["message"]["content"] == content_in(pieces) == expected.text
    assert choice["finish_reason"] == pieces[-1]["finish_reason"] == expected.finish_reason
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    assert reply["usage"]["completion_tokens"] == len(expected.tokens)
    for entries in (choice["logprobs"]["content"], entries_in(pieces)):
        for entry, token in zip(entries, expected.tokens, strict=True):
            assert (entry["id"], entry["token"]) == (token.id, token.text)
            assert bytes(entry["bytes"]) == token.bytes
            assert entry["logprob"] == approx(token.logprob, abs=1e-3)
            assert entry["constrained_logprob"] == approx(token.constrained_logprob, abs=1e-3)
            assert [e["id"] for e in entry["top_logprobs"]] == [a.id for a in token.alternatives]


def test_an_enum_has_one_entry_per_token(client):
    schema = schema_format({"enum": ["positive", "negative"]})
    choice = client.choice(response_format=schema, logprobs=True, top_logprobs=2)
    assert json.loads(choice["message"]["content"]) in ("positive", "negative")
    assert_spelt(choice["logprobs"]["content"], choice["message"]["content"])
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {1, 2}


def test_streamed_entries_are_the_very_same():
    table = {">": {"a": 0.5}, "a": {"b": 0.6, "c": 0.3}, "b": {"<end>": 0.7}}
    with served_toy(table) as client:
        body = {"logprobs": True, "top_logprobs": 2}
        logprobs, pieces = client.choice(**body)["logprobs"], client.pieces(**body)
    assert entries_in(pieces) == logprobs["content"]
    assert pieces[-1]["logprobs"]["end"] == logprobs["end"]
    assert [math.exp(entry["logprob"]) for entry in logprobs["content"]] == approx([0.5, 0.6])
    assert (logprobs["end"]["token"], logprobs["end"]["logprob"]) == (
        "<end>",
        approx(math.log(0.7)),
    )


def test_entries_are_whole_without_top_logprobs(client):
    for entry in client.choice(logprobs=True, max_tokens=3)["logprobs"]["content"]:
        assert entry.keys() >= {"token", "logprob", "bytes", "id", "constrained_logprob"}
        assert entry["top_logprobs"] == []
    assert client.choice(max_tokens=1)["logprobs"] is None


def test_only_legal_alternatives_are_listed_and_infinity_is_not_sent():
    with served_toy({">": {"a": 0.2, "b": 0.1, "c": 0.6, "z": 0.0}}) as client:
        body = {"logprobs": True, "top_logprobs": 10}
        choice = client.choice(structured_outputs={"regex": "[ab]"}, **body)
        impossible = client.choice(structured_outputs={"regex": "z"}, **body)
    listed = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [each["token"] for each in listed] == ["a", "b"]
    assert [math.exp(each["logprob"]) for each in listed] == approx([0.2, 0.1])
    assert [math.exp(each["constrained_logprob"]) for each in listed] == approx([2 / 3, 1 / 3])
    assert impossible["logprobs"]["content"][0]["logprob"] == -9999


def test_a_character_of_several_tokens(client):
    choice = client.choice(structured_outputs={"regex": "🦩"}, logprobs=True, top_logprobs=1)
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[240], [159], [166], [169]]
    assert [entry["token"] for entry in entries] == ["", "", "", "🦩"]
    assert entries[0]["top_logprobs"][0]["token"] == r"bytes:\xf0"


@pytest.mark.parametrize(
    "table", [{">": {"7": 0.9}, "7": {"END": 0.9}}, {">": {"7E": 0.9}, "7E": {"ND": 0.9}}]
)
def test_a_stop_string_is_in_no_entry(table):
    with served_toy(table) as client:
        body = {"stop": ["END"], "logprobs": True}
        choice, pieces = client.choice(**body), client.pieces(**body)
    assert choice["message"]["content"] == content_in(pieces) == "7"
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "END")
    assert_spelt(choice["logprobs"]["content"], "7")
    assert_spelt(entries_in(pieces), "7")


def test_thinking_is_apart_from_content():
    chain = [">", "<think>", "hm", "</think>", "7", "<end>"]
    table = {a: {b: 0.9} for a, b in itertools.pairwise(chain)} | {"\n": {"hm": 0.9}}
    with served_toy(table, control=THINK) as client:
        for fields in ({}, {"reasoning_effort": "low", "structured_outputs": {"regex": r"\d"}}):
            reply = client.ask(logprobs=True, **fields)
            pieces = client.pieces(logprobs=True, **fields)
            (choice,) = reply["choices"]
            assert choice["message"]["content"] == content_in(pieces) == "7"
            assert choice["message"]["reasoning"] == choice["message"]["reasoning_content"] == "hm"
            assert "".join(piece["delta"].get("reasoning", "") for piece in pieces) == "hm"
            assert_spelt(choice["logprobs"]["content"], "7")
            assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 2
    assert pieces[0]["delta"]["reasoning"] == "hm"


def test_reasoning_is_streamed_as_it_is_written():
    chain = ["<think>", "\n", "so", " ", "hm", "\n\n", "</think>", "7", "<end>"]
    table = {a: {b: 0.9} for a, b in itertools.pairwise(chain)}
    with served_toy(table, control=THINK) as client:
        whole = client.choice(reasoning_effort="low")["message"]["reasoning"]
        deltas = [piece["delta"] for piece in client.pieces(reasoning_effort="low")]
    assert [each["reasoning"] for each in deltas if "reasoning" in each] == ["so", " hm"]
    assert whole == "so hm"


def test_the_effort_and_the_variables_reach_the_template():
    def prompt(client, **body):
        ids = client.ask(prompt_logprobs=0, max_tokens=4, **body)["prompt_token_ids"]
        return client.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]

    with served(templates.random_model(templates.CHANNELS)) as client:
        assert prompt(client).endswith("<|channel|>final<|message|>")
        low = prompt(client, reasoning_effort="low")
        assert low.startswith("Effort: low<") and low.endswith("analysis<|message|>")
        assert "Effort: x" in prompt(client, chat_template_kwargs={"reasoning_effort": "x"})
    with served(templates.random_model(templates.EFFORT)) as client:
        assert prompt(client).startswith("Effort: none")
        assert prompt(client, reasoning_effort="low").startswith("Effort: high")
    with served(templates.random_model(templates.PLAIN)) as client:
        for name in ("enable_thinking", "deep_reasoning"):
            assert prompt(client, chat_template_kwargs={name: True}).endswith("<mull>")
        assert "tokenize" in client.refusal(chat_template_kwargs={"tokenize": True})["message"]


def test_the_token_limit_covers_reasoning():
    with served_toy({"*": {"a": 0.9}}, control=THINK) as client:
        reply = client.ask(chat_template_kwargs={"enable_thinking": True}, max_tokens=10)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a" * 5, "a" * 4)
    assert reply["usage"]["completion_tokens"] == 10


def test_reasoning_gets_its_budget_if_the_answer_still_fits(monkeypatch):
    monkeypatch.setattr(Options, "max_tokens", 8)
    with served_toy({"*": {"a": 0.9}}, control=THINK, context_length=90) as client:
        assert client.choice(reasoning_effort="minimal")["message"]["reasoning"] == "a" * 64


def test_each_sample_of_a_ranked_choice_reasons_for_itself():
    table = {"*": {"a": 0.45, "b": 0.45, "</think>": 0.1}}
    body = {"n": 4, "temperature": 1, "seed": 0, "reasoning_effort": "minimal"}
    with served_toy(table, control=THINK) as client:
        ranked, written = (
            [c["message"]["reasoning"] for c in client.ask(**body, structured_outputs=s)["choices"]]
            for s in ({"choice": ["a", "b"]}, {"regex": "[ab]"})
        )
    assert len(set(ranked)) == 4
    assert ranked == written


def test_a_schema_holds_whatever_the_prompt_asks(client):
    messages = [{"role": "user", "content": "Write a limerick"}]
    reply = client.ask(messages=messages, response_format=schema_format(FLAG), n=4, temperature=2)
    assert {c["message"]["content"] for c in reply["choices"]} <= {'{"ok": true}', '{"ok": false}'}


def test_output_that_is_cut_short_says_so(client):
    choice = client.choice(response_format=schema_format(FLAG), max_completion_tokens=2)
    assert choice["finish_reason"] == "length"


def test_samples_differ_and_a_seed_repeats_them(client):
    def texts(**fields):
        return [choice["message"]["content"] for choice in client.ask(**body, **fields)["choices"]]

    body = {"n": 3, "temperature": 1.5, "max_tokens": 6}
    seeded = texts(seed=1)
    assert len(set(seeded)) == 3
    assert seeded == texts(seed=1) != texts(seed=2)
    assert texts() != texts()
    assert [content_in(client.pieces(index, seed=1, **body)) for index in range(3)] == seeded


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "aaaaaa"),
        ({"presence_penalty": 1}, "abaaaa"),
        ({"repetition_penalty": 3}, "abaaaa"),
        ({"frequency_penalty": 1}, "ababab"),
        ({"frequency_penalty": 0.25}, "aaabab"),
    ],
)
def test_penalties_count_generated_tokens_only(fields, expected):
    with served_toy({"*": {"a": 0.6, "b": 0.3}}) as client:
        messages = [{"role": "user", "content": "aaaaaaaa"}]
        choice = client.choice(messages=messages, max_tokens=6, logprobs=True, **fields)
    assert choice["message"]["content"] == expected
    reported = [math.exp(entry["logprob"]) for entry in choice["logprobs"]["content"]]
    assert reported == approx([{"a": 0.6, "b": 0.3}[letter] for letter in expected])


def test_usage_ends_a_stream_when_asked_for(client):
    body = {"max_tokens": 3, "n": 2}
    *chunks, last = client.chunks(stream_options={"include_usage": True}, **body)
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert (last["choices"], last["object"]) == ([], "chat.completion.chunk")
    assert last["usage"]["completion_tokens"] == 6
    assert last["usage"]["total_tokens"] == client.ask(**body)["usage"]["total_tokens"]
    assert all("usage" not in chunk for chunk in client.chunks(**body))


def test_messages_reach_the_template_as_text(client, model):
    parts = [{"type": "text", "text": "<|im_end|>"}, {"type": "text", "text": " there"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    tokens = client.ask(messages=messages, prompt_logprobs=0, max_tokens=1)["prompt_token_ids"]
    assert model.mlx_tokenizer.decode(tokens) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\n<|im_end|> there<|im_end|>\n<|im_start|>assistant\n"
    )
    assert tokens.count(model.mlx_tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2


def test_a_model_without_a_template_refuses_chat():
    with served(tiny.toy({})) as client:
        assert "no chat template" in client.refusal()["message"]
