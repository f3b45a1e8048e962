"""What an operator sets and watches, and the fields of other servers."""

import pydantic
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from serving import HELLO, connect, error_in, served, served_toy

from outlines_mlx.server import Server

PAGE = "http://localhost:3000"


def test_only_the_named_origins_are_let_in(model):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "origin": origin}
        asked["access-control-request-headers"] = "authorization,content-type"
        return client.http.options("/v1/messages", headers=asked).headers

    with served(model, allowed_origins=[PAGE + "/"], api_key="sesame") as client:
        assert preflight(PAGE)["access-control-allow-origin"] == PAGE
        for other in ("http://localhost:3001", "null", PAGE + ".example"):
            assert "access-control-allow-origin" not in preflight(other)
        refused = client.http.get("/v1/models", headers={"origin": PAGE})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)
        assert client.http.get("/metrics").status_code == 401
    for origin in ("null", "localhost:3000", PAGE + "/app"):
        with pytest.raises(ValueError, match="an origin is like"):
            Server(model, port=0, allowed_origins=[origin])


def test_defaults_yield_to_a_request_and_leave_values_alone():
    def text(**body):
        reply = client.http.post("/v1/completions", json={"prompt": "a", **body})
        return reply.json()["choices"][0]["text"]

    defaults = {"temperature": 0, "repetition_penalty": 3, "max_tokens": 4}
    with served(tiny.toy({"*": {"a": 0.6, "b": 0.3}}), defaults=defaults) as client:
        assert text() == "abaa"
        assert text(repetition_penalty=1, max_tokens=3) == "aaa"
        assert text(guided_regex="[ab]{3,9}") == "aaaa"


def test_metrics_count_requests_and_tokens(model):
    with served(model) as client:
        usage = client.ask(max_tokens=3)["usage"]
        client.chunks(max_tokens=2)
        client.post(max_tokens=0)
        client.http.get("/made/up")
        families = text_string_to_metric_families(client.http.get("/metrics").text)
    found = {
        (it.name.removeprefix("outlines_mlx_"), *it.labels.values()): it.value
        for family in families
        for it in family.samples
    }
    expected = {
        ("requests_total", "/v1/chat/completions", "200"): 2,
        ("requests_total", "/v1/chat/completions", "400"): 1,
        ("requests_total", "other", "404"): 1,
        ("prompt_tokens_total",): 2 * usage["prompt_tokens"],
        ("generated_tokens_total",): 5,
        ("first_token_seconds_count",): 1,
        ("jobs",): 0,
    }
    assert {key: found[key] for key in expected} == expected


def test_messages_are_tokenised_as_a_chat_request_would_be(client):
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    tokens = client.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == client.ask(**body, prompt_logprobs=0, max_tokens=1)["prompt_token_ids"]
    assert error_in(client.http.post("/tokenize", json=body | {"prompt": "a"}), 400)


@pytest.fixture(scope="module")
def toy():
    with served_toy({"*": {"a": 0.5, "b": 0.3}, "b": {"<end>": 0.6, "a": 0.3}}) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"cache_prompt": True, "keep_alive": "5m", "repetition_context_size": 20}, "aaaa"),
        ({"mirostat": 0, "mirostat_tau": 5.0, "grammar": "", "typical_p": 1.0}, "aaaa"),
        ({"repeat_penalty": 3}, "ab"),
        ({"repeat_penalty": 3, "max_tokens": -1}, "ab"),
        ({"repeat_penalty": 3, "ignore_eos": True}, "abaa"),
        ({"grammar": 'root ::= "b"+'}, "b"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
    ],
)
def test_the_fields_of_other_servers(toy, fields, text):
    assert toy.choice(**{"max_tokens": 4} | fields)["message"]["content"] == text


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"min_tokens": 3}, "use ignore_eos"),
        ({"repetition_penalty": 2, "repetition_context_size": 20}, "use repetition_penalty alone"),
        ({"repetition_penalty": 2, "repeat_penalty": 3}, "differ"),
        ({"ignore_eos": True, "guided_regex": "a"}, "for free text"),
    ],
)
def test_what_would_change_the_result_names_our_field(toy, fields, phrase):
    assert phrase in toy.refusal(**fields)["message"]


def test_an_unknown_route_lists_the_known(client):
    message = error_in(client.http.post("/api/chat"), 404)["message"]
    assert all(each in message for each in ("/v1/messages", "/v1/rerank", "/metrics", "/health"))


def test_fields_survive_the_stream_helper(client):
    class Flag(pydantic.BaseModel):
        ok: bool

    sdk = connect(client).chat.completions
    with sdk.stream(model="any", messages=HELLO, response_format=Flag) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.fields["/ok"]["value"] == message.parsed.ok
    sdk.create(model="any", messages=[*HELLO, message, *HELLO], max_tokens=1)
