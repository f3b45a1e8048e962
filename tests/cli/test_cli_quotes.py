"""Quotes and spans on the command line."""

import json
from pathlib import Path

from cli_support import files, read_output

QUOTE = {"type": "string", "x-quote": True, "maxLength": 12}
SCHEMA = {
    "type": "object",
    "properties": {"name": QUOTE, "all": {"type": "array", "items": QUOTE, "maxItems": 2}},
    "required": ["name", "all"],
}


def test_each_row_quotes_its_own_column_and_the_table_has_the_spans(cli, reviews):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    job = ["--template", "Extract: {text}", "--source-column", "text"]
    assert cli("generate", "--schema", "schema.json", *files(output="out.csv"), *job).status == 0
    for row in read_output("out.csv"):
        values = [row["name"].removeprefix("'"), *json.loads(row["all"])]
        spans = [json.loads(row["name_spans"]), *json.loads(row["all_spans"])]
        for value, own in zip(values, spans, strict=True):
            assert {row["text"][start:end] for start, end in own} == {value}
    assert cli("generate", "Hi", "--quote", "--source", "fox").out == "fox\n"
    assert cli("generate", "Hi", "--source", "fox").refused("--schema or --quote", status=2)


def test_records_that_something_else_wrote_are_audited(cli):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    records = [{"all": [], "name": name} for name in ("Dana", "Ann", 7)]
    lines = (json.dumps({"mail": "I am Dana.", "record": each}) for each in records)
    Path("in.jsonl").write_text("\n".join(lines))
    job = [*files("in.jsonl", "out.csv"), "--column", "record", "--prompt-column", "mail"]
    assert cli("score", "--schema", "schema.json", *job).status == 3
    found, invented, invalid = read_output("out.csv")
    assert (found["name_spans"], invented["name_spans"]) == ("[[5, 9]]", "[]")
    assert 0 < float(found["name_probability"]) < 1 and "/name" in invalid["error"]


def test_a_record_that_is_a_list_has_one_column_of_spans(cli):
    Path("schema.json").write_text(json.dumps({"type": "array", "items": QUOTE, "minItems": 1}))
    Path("in.jsonl").write_text(json.dumps({"text": "fox", "record": ["Ann", "fox"]}))
    job = ["--schema", "schema.json", *files("in.jsonl", "out.csv"), "--overwrite"]
    assert cli("generate", *job, "--max-tokens", 1, "--on-limit", "close").status == 0
    assert read_output("out.csv")[0]["spans"] == "[[[0, 3]]]"
    for source, spans in (["--source-column", "text"], "[[], [[0, 3]]]"), ([], ""):
        assert cli("score", *job, "--column", "record", *source).status == 0
        assert read_output("out.csv")[0]["spans"] == spans
