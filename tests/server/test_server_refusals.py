"""Bad requests get a clear error."""

import functools
import importlib
import socket
import sys
from urllib.parse import urlsplit

import pytest
from openai.types import completion_create_params as text_reference
from openai.types.chat import completion_create_params as chat_reference
from serving import HELLO, error_in, schema_format

from outlines_mlx.server import Server, limits
from outlines_mlx.server.chat import ChatBody
from outlines_mlx.server.completions import CompletionBody

JSON = {"content-type": "application/json"}
PAIR = {"choice": ["a", "b"]}


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"audio": {"voice": "alloy"}}, "audio is not supported"),
        ({"length_penalty": 1.2}, "length_penalty is not supported"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_choice excludes guided_regex"),
        ({"stop_token_ids": [7]}, "use stop"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"verbosity": "loud"}, "verbosity"),
        ({"reasoning_effort": "high"}, "no think tokens"),
        ({"chat_template_kwargs": {"style": 1}}, "chat_template_kwargs.style is not supported"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": 3}, "logprobs: Input should be a valid boolean"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"temperature": -1}, "temperature"),
        ({"min_p": 2}, "min_p: Input should be between 0 and 1"),
        ({"seed": "1"}, "seed: Input should be an integer"),
        ({"n": limits.SAMPLES + 1}, "less than or equal to 128"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"logit_bias": {"yes": 1}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "names token 99999"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * (limits.MESSAGES + 1)}, "at most 2048"),
        ({f"field{number}": 1 for number in range(200)}, "202 fields"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "x"}]}, "the id 'x'"),
        (user([{"type": "image_url", "image_url": {}}]), "needs a data URL"),
        (user("a " * 3000), "the context holds 2,048"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": schema_format({"type": "wrong"})}, "bad schema"),
        ({"response_format": schema_format({"$ref": "other.json"})}, "other.json"),
        ({"response_format": schema_format(nested(120))}, "limit of 100 nested"),
        ({"response_format": schema_format(nested(400))}, "recursion limit"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": PAIR}, "excludes"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": PAIR | {"regex": "a"}}, "exactly one"),
        ({"structured_outputs": {"choice": []}}, "empty"),
        ({"structured_outputs": {"choice": list(map(str, range(5001)))}}, "5,000 choices"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"json": "[" * 100_000}}, "nested too deeply"),
        ({"structured_outputs": PAIR, "presence_penalty": 1}, "presence_penalty works token by"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": [1, "a"]}, "a list of token ids"),
        ({"prompt": [[11], [99999]]}, "99999 is not a token id"),
        ({"prompt": ["a"] * 3, "n": 100}, "limit of 256 choices"),
        ({"prompt": "a", "logprobs": True}, "logprobs: Input should be a valid integer"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_the_error_names_the_cause(client, fields, phrase):
    error = client.refusal(**fields)
    assert phrase in error["message"]
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"prompt": ""}, "prompt", "invalid_prompt"),
        ({"prompt": ["a", [99999], "b"]}, "prompt[1]", "invalid_prompt"),
        ({"prompt": ["a", "b", "a " * 3000]}, "prompt[2]", "context_length_exceeded"),
        (user("a " * 3000), "messages", "context_length_exceeded"),
        (
            {"structured_outputs": {"choice": ["a", "b" * 100_000]}},
            "structured_outputs",
            "context_length_exceeded",
        ),
    ],
)
def test_the_error_names_the_text_at_fault(client, fields, param, code):
    error = client.refusal(**fields)
    assert (error["param"], error["code"]) == (param, code)
    assert error["message"].startswith(f"{param}: ")


def test_every_field_of_openais_is_known_or_refused_on_purpose():
    chat = set(chat_reference.CompletionCreateParamsStreaming.__annotations__)
    refused = {"audio", "function_call", "functions", "moderation", "web_search_options"}
    assert chat - set(ChatBody.model_fields) == refused
    text = set(text_reference.CompletionCreateParamsStreaming.__annotations__)
    assert text <= set(CompletionBody.model_fields)


def test_what_cannot_change_the_result_is_accepted(client):
    idle = {"user": "me", "store": True, "metadata": {}, "audio": None, "tool_choice": "auto"}
    idle |= {"verbosity": "low", "length_penalty": 1.0, "stop_token_ids": [], "echo": False}
    idle |= {"skip_special_tokens": True, "min_tokens": 0, "request_id": "a", "functions": []}
    reply = client.ask(model="../some/other-model", max_tokens=3, stop=[""], **idle)
    assert reply["model"] == "tiny"
    assert reply["choices"] == client.ask(max_tokens=3)["choices"]
    assert [each["id"] for each in client.http.get("/v1/models").json()["data"]] == ["tiny"]
    assert client.http.get("/v1/models/any/name").json()["id"] == "tiny"


def test_a_refusal_is_shown_as_what_was_said(client):
    def prompt(**said):
        messages = [*HELLO, {"role": "assistant", **said}, *HELLO]
        return client.ask(messages=messages, prompt_logprobs=0, max_tokens=1)["prompt_token_ids"]

    part = {"type": "refusal", "refusal": "No."}
    assert prompt(content="No.") == prompt(content=None, refusal="No.") == prompt(content=[part])


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
)
def test_a_malformed_body(client, content):
    assert error_in(client.http.post("/v1/completions", content=content, headers=JSON), 400)


def test_other_routes_and_methods(client):
    assert "/v1/embeddings" in error_in(client.http.post("/v1/embeddings"), 404)["message"]
    assert "end in /v1" in error_in(client.http.post("/chat/completions"), 404)["message"]
    assert error_in(client.http.get("/v1/completions"), 405)


def test_a_large_body_is_refused_before_it_is_sent(client):
    address = urlsplit(client.url)
    with socket.create_connection((address.hostname, address.port), timeout=10) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n" % (limits.BODY_BYTES + 1)
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_without_a_length_is_refused(client):
    chunks = iter([b" " * limits.BODY_BYTES, b"{}"])
    error = error_in(client.http.post("/v1/completions", content=chunks, headers=JSON), 413)
    assert "4,194,304 bytes" in error["message"]


def test_bad_settings_are_refused_at_the_start(client, model):
    with pytest.raises(OSError, match=r"cannot listen on 127\.0\.0\.1:\d+: .*in use"):
        Server(model, port=urlsplit(client.url).port)
    with pytest.raises(ValueError, match="port"):
        Server(model, port=70000)
    with pytest.raises(ValueError, match="empty"):
        Server(model, port=0, api_key="")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "outlines_mlx.server")
    with pytest.raises(ImportError, match=r'needs uvicorn.*pip install "\.\[server\]"'):
        importlib.import_module("outlines_mlx.server")
