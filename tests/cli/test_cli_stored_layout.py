"""What was made when the input always came first goes on so, on every route.

f27a087 wrote the files in the folder of that name. Never write them again.
"""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from cli_support import assert_same, files, read_output

import outlines_mlx
from outlines_mlx.cli.readers.questions import read_questions
from outlines_mlx.questions import Choice, Wording
from outlines_mlx.server import Server

ASKED = ["--questions", "team.json"]
JOBS = {
    "asked": ASKED,
    "calibrated": [*ASKED, "--calibration", "team.calibration.json"],
    "fitted": ["--decider", "team.decider.json"],
}


@pytest.fixture(autouse=True)
def stored(folder):
    shutil.copytree(Path(__file__).with_name("stored") / "f27a087", folder, dirs_exist_ok=True)


def first_row(job):
    row = read_output(f"{job}.jsonl")[0]
    return row["input"]["text"], outlines_mlx.from_dict(row["result"])["team"]


def test_the_defaults_answer_otherwise(library):
    text, then = first_row("asked")
    now = library.decide(text, read_questions(Path("team.json")))["team"]
    assert now.probabilities != pytest.approx(then.probabilities, abs=0.01)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_is_half_done_ends_as_it_would_have(cli, job):
    output, job_file = Path(f"{job}.jsonl"), Path(f"{job}.jsonl.job.json")
    whole = read_output(output)
    assert cli("decide", *JOBS[job], *files("texts.jsonl", "new.jsonl")).status == 0
    if job != "asked":
        assert_same(read_output("new.jsonl"), whole)

    begun, new = (
        json.loads(job_file.read_text()),
        json.loads(Path("new.jsonl.job.json").read_text()),
    )
    # Each release of transformers saves the tokenizer's files in its own way.
    begun["settings"]["model config"] = new["settings"]["model config"]
    job_file.write_text(json.dumps(begun | {"finished": False}))
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    assert cli("decide", *JOBS[job], *files("texts.jsonl", output)).status == 0
    assert_same(read_output(output), whole)


def test_a_wording_that_asks_for_another_layout_is_refused(cli):
    Path("wording.yaml").write_text("question_first: true")
    worded = ["--wording", "wording.yaml"]
    assert cli("decide", "Hi", *JOBS["calibrated"], *worded).refused("another layout")
    job = cli("decide", *ASKED, *worded, *files("texts.jsonl", "asked.jsonl"))
    assert job.refused("another --wording")


def test_a_calibration_names_the_wording_that_fits_it(library):
    (text, then), questions = first_row("calibrated"), read_questions(Path("team.json"))
    calibration = outlines_mlx.load_calibration("team.calibration.json")
    with pytest.raises(ValueError, match=r"Wording\(question_first=False, abridged=False\)"):
        calibration.apply(library.decide(text, questions))
    wording = Wording(question_first=False, abridged=False)
    now = calibration.apply(library.decide(text, questions, wording=wording))["team"]
    assert_same(now.to_dict(), then.to_dict())


@pytest.mark.parametrize(("job", "kind"), [("calibrated", "calibration"), ("fitted", "decider")])
def test_a_server_keeps_the_layout_for_the_learnt_question_alone(library, job, kind):
    load = library.load_decider if kind == "decider" else outlines_mlx.load_calibration
    (text, then), team = first_row(job), read_questions(Path("team.json"))["team"]
    choices = [{"value": value, "description": about} for value, about in team.options.items()]
    asked = [
        {"type": "choice", "instructions": it, "choices": choices} for it in (team.text, "Who?")
    ]
    server = Server(library, port=0, log_level="error", **{kind: load(f"team.{kind}.json")})
    with server.in_background() as url:
        body = {"input": text, "questions": asked}
        learnt, other = httpx.post(f"{url}/v1/decisions", json=body, timeout=60).json()["answers"]
    assert (learnt["choice"], learnt["accepted"]) == (then.value, then.accepted)
    assert learnt["confidence"] == pytest.approx(then.confidence, abs=1e-3)
    alone = library.decide(text, {"it": Choice("Who?", team.options)})["it"]
    assert other["confidence"] == pytest.approx(alone.confidence, abs=1e-3)
