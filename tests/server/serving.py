"""A real server on loopback, and short ways to ask it things."""

import contextlib
import json
import re
import time
from pathlib import Path

import httpx
import openai
import tiny

from outlines_mlx.server import Server

DOCS = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
RECIPES = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
HELLO = [{"role": "user", "content": "hello"}]
THINK = ("<think>", "</think>")
# A toy's answer starts after the ">".
TOY_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}>"


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Client:
    """Requests are greedy unless they say otherwise."""

    def __init__(self, http):
        self.http = http
        self.url = str(http.base_url).rstrip("/")

    def post(self, **body):
        return self.http.post(**self.request(**body))

    def request(self, **body):
        """A chat, unless `body` has a prompt."""
        if "prompt" in body:
            return {"url": "/v1/completions", "json": {"temperature": 0} | body}
        return {"url": "/v1/chat/completions", "json": {"messages": HELLO, "temperature": 0} | body}

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def choice(self, **body):
        (only,) = self.ask(**body)["choices"]
        return only

    def chunks(self, **body):
        response = self.post(stream=True, **body)
        assert response.headers["content-type"] == "text/event-stream", response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def pieces(self, index=0, **body):
        choices = [choice for chunk in self.chunks(**body) for choice in chunk["choices"]]
        return [choice for choice in choices if choice["index"] == index]

    def refusal(self, **body):
        return error_in(self.post(**body), 400)

    def wait_for(self, **health):
        deadline = time.monotonic() + 20
        while not health.items() <= (found := self.http.get("/health").json()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.005)


def error_in(response, status):
    assert response.status_code == status, response.text
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@contextlib.contextmanager
def served(model, **settings):
    server = Server(model, port=0, name="tiny", log_level="critical", **settings)
    # verify=False saves loading certificates that plain HTTP never uses.
    with (
        server.in_background() as url,
        httpx.Client(base_url=url, timeout=30, trust_env=False, verify=False) as http,
    ):
        yield Client(http)


def served_toy(table, **settings):
    return served(tiny.toy(table, chat_template=TOY_TEMPLATE, **settings))


def connect(client):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0)


def run_recipe(heading, client):
    code = re.search(r"```python\n(.*?)```", RECIPES, re.DOTALL)[1]
    code += re.search(rf"## {heading}\n.*?```python\n(.*?)```", RECIPES, re.DOTALL)[1]
    names = {"__name__": "recipe"}
    exec(
        compile(code.replace("http://127.0.0.1:8080", client.url), heading, "exec", 0, True), names
    )
    return names


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def entries_in(pieces):
    return [
        entry for piece in pieces if piece["logprobs"] for entry in piece["logprobs"]["content"]
    ]


def content_in(pieces):
    return "".join(piece["delta"].get("content") or "" for piece in pieces)


def assert_spelt(entries, content):
    assert "".join(entry["token"] for entry in entries) == content
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == content.encode()
