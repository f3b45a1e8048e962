"""Half-finished jobs of version 0.1.0 (commit bc31175) resume. Never write `stored` again."""

import json
import shutil
from pathlib import Path

import pytest
from cli_support import CHOICES, files, read_output

import outlines_mlx

COMMANDS = {
    "labels": f"choice {' '.join(CHOICES)} --prior batch --top 2 --label-column label",
    "records": "generate --schema schema.json --rank-fields --max-tokens 60 --on-limit close "
    "--retries 2 --system Brief.",
    "texts": "generate --max-tokens 3 --temperature 0.5 --top-k 9 --top-p 0.9 --min-p 0.01 "
    "--seed 1 --stop-at zzz --logit-bias 70=1 --no-chat --template Say:{text}",
    "scores": "score --prompt Say. --end",
}


@pytest.fixture(autouse=True)
def stored(folder, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), folder, dirs_exist_ok=True)
    settings = json.loads(Path("labels.csv.job.json").read_text())["settings"]
    # Weights that are random differ between MLX's backends and releases.
    same_weights = {name: settings[name] for name in ("model", "adapter_path")}
    monkeypatch.setattr("outlines_mlx.cli.models.fingerprint", lambda *_: same_weights)


def resume(cli, output, *flags):
    return cli(*COMMANDS[Path(output).stem].split(), *files("input.jsonl", output), *flags)


@pytest.mark.parametrize("flags", [[], ["--retry-failed"]])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_job_resumes_in_its_own_columns(cli, name, suffix, flags):
    output, job_file = name + suffix, Path(f"{name}{suffix}.job.json")
    before, job_before = Path(output).read_bytes(), json.loads(job_file.read_text())
    summary = resume(cli, output, "--json", *flags).json
    assert (summary["rows"], summary["failed"], summary.pop("output")) == (4, 1, output)
    assert Path(output).read_bytes().startswith(before)
    assert json.loads(job_file.read_text()) == job_before | {
        "finished": True,
        "summary": summary,
        "model": json.loads(job_file.read_text())["model"],
    }

    old, *_, new = read_output(output)
    assert list(new) == list(old)
    if suffix == ".csv":
        assert [bool(cell) for cell in new.values()] == [bool(cell) for cell in old.values()]
        assert (new["row"], new.get("input_text", new["text"])) == ("3", "the dog")
    else:
        assert (new["row"], new["input"]) == (3, {"text": "the dog", "label": "green"})
        assert type(outlines_mlx.from_dict(new["result"])) is type(
            outlines_mlx.from_dict(old["result"])
        )


@pytest.mark.parametrize("output", ["labels.csv", "labels.jsonl"])
def test_the_stored_prior_ranks_the_remaining_rows_and_other_prompts(cli, library, output):
    prior = json.loads(Path(output + ".prior.json").read_text())["scores"]
    expected = pytest.approx(
        library.rank("the dog", list(prior), prior=prior).best.probability, 1e-3
    )
    assert resume(cli, output, "--json").json["labelled"] == 3
    row = read_output(output)[3]
    assert (
        float((row["result"]["candidates"][0] if "result" in row else row)["probability"])
        == expected
    )
    alone = cli("choice", "the dog", *CHOICES, "--prior", output + ".prior.json", "--json").json
    assert alone["candidates"][0]["probability"] == expected


def test_a_job_whose_input_was_read_as_other_rows_is_refused(cli):
    """That version skipped a workbook's row if it held only a formula without a value."""
    job_file = Path("scores.csv.job.json")
    job_file.write_text(json.dumps(json.loads(job_file.read_text()) | {"rows": 3}))
    assert resume(cli, "scores.csv").refused("found other rows in --input", "--overwrite")


def test_a_job_that_read_chats_as_text_is_refused(cli):
    Path("chats.jsonl").write_text('{"text": [{"role": "user", "content": "hi"}]}')
    command = ["choice", *files("chats.jsonl"), *CHOICES]
    assert cli(*command).status == 0
    job = json.loads(Path("out.jsonl.job.json").read_text())
    del job["settings"]["chats"]
    Path("out.jsonl.job.json").write_text(json.dumps(job))
    assert cli(*command).refused("another reading of chats")
