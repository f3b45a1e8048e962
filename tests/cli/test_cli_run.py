"""`run`: a task in a file of its own reaches jobs and calibration."""

import json
import runpy
from pathlib import Path

import pytest
from cli_support import SCHEMA, assert_same, files, read_output

from outlines_mlx.running import run

TASKS = f"""
from outlines_mlx.policies.rank import rank
from outlines_mlx.questions import Choice
from outlines_mlx.tasks import Decide, Generate, Task

class Colour(Task):
    def __init__(self, model):
        super().__init__(model, model._compiler.compile_choices(["red", "green", "blue"]))

    def encode(self, text):
        return super().encode("Colour of " + text)

    def policy(self, prompt, progress):
        return (yield from rank(self.context(prompt, progress), self.language))

class Other(Colour):
    pass

class Count(Colour):
    def policy(self, prompt, progress):
        return len((yield from super().policy(prompt, progress)))

class Asked(Decide):
    def __init__(self, model):
        super().__init__(model, dict(label=Choice("Colour?", ["red", "green", "blue"])))

class Record(Generate):
    def __init__(self, model):
        super().__init__(model, {SCHEMA!r})
"""


@pytest.fixture(autouse=True)
def tasks(folder, reviews):
    Path("tasks.py").write_text(TASKS)


@pytest.mark.parametrize("name", ["Colour", "Asked", "Record"])
def test_a_task_resumes_and_is_calibrated(cli, reviews, library, name):
    record = {"kind": "billing", "customer": {"paid": True}}
    rows = [row | {"label": record} if name == "Record" else row for row in reviews]
    Path("rows.json").write_text(json.dumps(rows))
    job = ["run", f"tasks.py:{name}", *files("rows.json"), "--json"]
    assert cli(*job).json["rows"] == 12
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-40])
    assert "already has 11 of 12" in cli(*job).err
    task = runpy.run_path("tasks.py")[name](library)
    expected = [each.to_dict() for each in run(task, [row["text"] for row in reviews])]
    assert_same([line["result"] for line in read_output()], expected)

    cli("evaluate", "out.jsonl", "--label-column", "label", "--max-error", 0.9, "--save", "it.json")
    summary = cli(*job, "--calibration", "it.json").json
    assert summary["failed"] == 0
    assert summary["accepted"] == sum(line["accepted"] for line in read_output())
    other = ["run", "tasks.py:Other", *files(output="new.jsonl"), "--calibration", "it.json"]
    assert cli(*other).refused("made with another task")


def test_what_run_refuses(cli):
    assert cli("run", "tasks.py", *files()).refused("FILE.py:CLASS", status=2)
    assert cli("run", "tasks.py:Choice", *files()).refused("no subclass", "Choice")
    assert cli("run", "tasks.py:Colour", *files(output="out.csv")).refused(".jsonl", status=2)
    assert cli("run", "tasks.py:Count", *files()).refused("Rankings or Decisions, not int")
    assert cli("run", "tasks.py:Colour", *files()).status == 0
    Path("tasks.py").write_text(TASKS.replace("Colour of", "Hue of"))
    assert cli("run", "tasks.py:Colour", *files()).refused("another task file")
