"""The library, the command line and every route answer one request alike."""

import json

import pytest
import tiny
from schema_helpers import object_of
from serving import schema_format, served

import outlines_mlx
from outlines_mlx.cli import main

PROMPT = "The quick brown fox. Rate it."
SCHEMA = object_of(
    level={"enum": ["high", "highest", "hello", "low"]},
    count={"type": "integer", "minimum": 0, "maximum": 999},
    note={"type": "string", "maxLength": 5},
    paid={"type": "boolean"},
)


def test_the_same_request_gets_the_same_value_and_confidences(checkpoint, tmp_path, capsys):
    model = outlines_mlx.load(checkpoint)
    own = model.complete(PROMPT, SCHEMA)
    assert own.text != model.complete(PROMPT, SCHEMA, rank_fields=False).text
    expected = {pointer: field.confidence for pointer, field in own.fields.items()}

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ["--model", str(checkpoint), "--schema", str(tmp_path / "schema.json"), "--json"]
    assert main(["generate", PROMPT, *flags]) == 0
    printed = outlines_mlx.from_dict(json.loads(capsys.readouterr().out))
    answers = [(printed.text, {key: it.confidence for key, it in printed.fields.items()})]

    def note(text, fields):
        answers.append((text, {key: it["confidence"] for key, it in fields.items()}))

    messages, ids = [{"role": "user", "content": PROMPT}], model.render(PROMPT, tokenize=True)
    as_vllm = {"structured_outputs": {"json": SCHEMA}}
    text_format = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
    with served(model) as client:

        def post(route, **body):
            return client.http.post(f"/v1/{route}", json=body).json()

        for format in (as_vllm, {"response_format": schema_format(SCHEMA)}):
            (choice,) = post("chat/completions", messages=messages, **format)["choices"]
            note(choice["message"]["content"], choice["fields"])
            (choice,) = post("completions", prompt=ids, **format)["choices"]
            note(choice["text"], choice["fields"])
        for format in (as_vllm, {"text": text_format}):
            (item,) = post("responses", input=PROMPT, **format)["output"]
            note(item["content"][0]["text"], item["fields"])
    assert answers == [(own.text, pytest.approx(expected, rel=1e-2))] * 7


def test_openais_formats_show_the_model_what_the_schema_explains():
    def replies(prompt):
        return {json.dumps({"seen": "In euros" in prompt and "Be brief" in prompt}): 1.0}

    schema = object_of(seen={"type": "boolean", "description": "In euros"})
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "?"}]
    with served(tiny.actor(tiny.replying("assistant\n", replies))) as client:

        def seen(**format):
            return client.choice(messages=chat, **format)["fields"]["/seen"]["value"]

        assert seen(response_format=schema_format(schema))
        assert not seen(structured_outputs={"json": schema})
        text = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        reply = client.http.post("/v1/responses", json={"input": chat, "text": text}).json()
        assert reply["output"][0]["fields"]["/seen"]["value"]
