"""Half-finished jobs of earlier releases resume. Never write the files in `stored` again.

Those of bc31175 lie in `stored` itself, and those of 05f3e33 in a folder of that name.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from cli_support import CHOICES, SCHEMA, assert_same, files, read_output

import outlines_mlx

COMMANDS = {
    "labels": f"choice {' '.join(CHOICES)} --prior batch --top 2 --label-column label",
    "records": "generate --schema schema.json --rank-fields --max-tokens 60 --on-limit close "
    "--retries 2 --system Brief.",
    "texts": "generate --max-tokens 3 --temperature 0.5 --top-k 9 --top-p 0.9 --min-p 0.01 "
    "--seed 1 --stop-at zzz --logit-bias 70=1 --no-chat --template Say:{text}",
    "scores": "score --prompt Say. --end",
}
LATER_COMMANDS = {
    "labels": f"choice {' '.join(CHOICES)} --prior batch --min-probability 0.6",
    "records": "generate --schema schema.json",
    "answers": "decide --questions 05f3e33/questions.yaml",
    "scores": "score",
}


@pytest.fixture(autouse=True)
def stored(folder, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), folder, dirs_exist_ok=True)
    settings = json.loads(Path("labels.csv.job.json").read_text())["settings"]
    # Weights that are random differ between MLX's backends and releases.
    same_weights = {name: settings[name] for name in ("model", "adapter_path")}
    monkeypatch.setattr("outlines_mlx.cli.migration.file_digests", lambda *_: same_weights)


def resume(cli, output, *flags):
    commands = LATER_COMMANDS if output.startswith("05f3e33/") else COMMANDS
    return cli(*commands[Path(output).stem].split(), *files("input.jsonl", output), *flags)


@pytest.mark.parametrize("flags", [[], ["--retry-failed"]])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("name", [*COMMANDS, *(f"05f3e33/{it}" for it in LATER_COMMANDS)])
def test_a_stored_job_resumes_with_all_that_it_held(cli, name, suffix, flags):
    output, job_file = name + suffix, Path(f"{name}{suffix}.job.json")
    before, job_before = read_output(output), json.loads(job_file.read_text())
    summary = resume(cli, output, "--json", *flags).json
    assert (summary["rows"], summary["failed"], summary.pop("output")) == (4, 1, output)
    added = {"coverage": "", "warning": "", "guess": ""} if output == "labels.csv" else {}
    assert [list(row.items()) for row in read_output(output)[:3]] == [
        list((row | added).items()) for row in before
    ]
    job = json.loads(job_file.read_text())
    assert job["settings"]["input"] == job_before["settings"]["input"]
    assert (job["version"], job["prior"], job["summary"]) == (2, job_before["prior"], summary)
    assert resume(cli, output, "--json").json == summary | {"output": output}

    old, *_, new = read_output(output)
    assert list(new) == list(old)
    if suffix == ".csv":
        always = (
            old.keys() - {"label", "coverage", "warning", "guess"} if "guess" in old else old.keys()
        )
        assert {it for it in always if new[it]} == {it for it in always if old[it]}
        assert (new["row"], new.get("input_text", new["text"])) == ("3", "the dog")
    else:
        assert (new["row"], new["input"]) == (3, {"text": "the dog", "label": "green"})
        assert type(outlines_mlx.from_dict(new["result"])) is type(
            outlines_mlx.from_dict(old["result"])
        )


@pytest.mark.parametrize("output", ["labels.csv", "labels.jsonl", "05f3e33/labels.jsonl"])
def test_the_stored_prior_ranks_the_remaining_rows_and_other_prompts(cli, library, output):
    prior = json.loads(Path(output + ".prior.json").read_text())["scores"]
    expected = pytest.approx(
        library.rank("the dog", list(prior), prior=prior).best.probability, 1e-3
    )
    assert resume(cli, output, "--json").json["failed"] == 1
    row = read_output(output)[3]
    assert (
        float((row["result"]["candidates"][0] if "result" in row else row)["probability"])
        == expected
    )
    alone = cli("choice", "the dog", *CHOICES, "--prior", output + ".prior.json", "--json").json
    assert alone["candidates"][0]["probability"] == expected


def test_a_job_that_was_begun_without_ranked_fields_goes_on_without(cli, library):
    output = "05f3e33/records.jsonl"
    assert resume(cli, output, "--rank-fields").refused("another --rank-fields")
    assert resume(cli, output).status == resume(cli, output, "--no-rank-fields").status == 3
    unranked = library.complete("the dog", SCHEMA, rank_fields=False)
    assert_same(read_output(output)[3]["result"], unranked.to_dict())


def test_a_job_whose_encoding_was_guessed_resumes_once_it_is_named(cli):
    job = ["score", *files("05f3e33/cp1252.csv", "05f3e33/guessed.csv")]
    assert cli(*job).refused("line 2", "--encoding")
    assert cli(*job, "--encoding", "macintosh").refused("row 0 has a result, but its input")
    assert cli(*job, "--encoding", "windows-1252").status == 0
    assert [row["text"] for row in read_output("05f3e33/guessed.csv")] == ["a café", "5 €"]


def test_a_job_whose_input_was_read_as_other_rows_is_refused(cli):
    """That version skipped a workbook's row if it held only a formula without a value."""
    job_file = Path("scores.csv.job.json")
    job_file.write_text(json.dumps(json.loads(job_file.read_text()) | {"rows": 3}))
    assert resume(cli, "scores.csv").refused("found other rows in --input", "--overwrite")


def test_a_job_that_read_chats_as_text_is_refused(cli):
    Path("chats.jsonl").write_text('{"text": [{"role": "user", "content": "hi"}]}')
    command = ["choice", *files("chats.jsonl"), *CHOICES]
    assert cli(*command).status == 0
    job = json.loads(Path("out.jsonl.job.json").read_text()) | {"version": 1}
    del job["settings"]["chats"]
    Path("out.jsonl.job.json").write_text(json.dumps(job))
    assert cli(*command).refused("another reading of chats")


def test_a_table_is_migrated_only_for_its_own_job_and_also_if_it_was_cut(cli):
    output = Path("labels.csv")
    output.write_bytes(cut := output.read_bytes()[:-9])
    assert resume(cli, "labels.csv", "--by", "byte_mean").refused("another --by")
    assert output.read_bytes() == cut
    assert resume(cli, "labels.csv").status == 3
    assert [bool(row["coverage"]) for row in read_output(output)] == [False, False, True, True]


def test_a_migrated_row_whose_guess_was_never_stored_can_be_run_again(cli):
    assert resume(cli, "labels.csv", "--min-probability", 0.9).status == 3
    output = Path("labels.csv")
    assert [read_output(output)[0][it] for it in ("label", "guess")] == ["", "red"]
    output.write_bytes(output.read_bytes().replace(b",,,red\r\n", b",,,\r\n"))
    assert resume(cli, "labels.csv", "--json").json["failed"] == 2
    assert resume(cli, "labels.csv", "--json", "--retry-failed").json["failed"] == 1


@pytest.mark.parametrize("output", ["labels.jsonl", "05f3e33/labels.jsonl"])
def test_a_stored_output_is_evaluated_as_it_is(cli, output):
    assert cli("evaluate", output, "--label-column", "label", "--json").json["count"] == 2


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("labels.csv", ["--choice", "pink"], "list of choices"),
        ("texts.jsonl", ["--top-k", 8], "--top-k"),
        ("texts.jsonl", ["--regex", "a+"], "--regex"),
        ("records.csv", ["--extra-keys"], "--extra-keys"),
        ("05f3e33/answers.csv", ["--questions", "other.yaml"], "--questions"),
    ],
)
def test_a_stored_job_refuses_other_flags(cli, output, flags, cause):
    Path("other.yaml").write_text(Path("05f3e33/questions.yaml").read_text().replace("?", "!"))
    before = Path(output).read_bytes()
    assert resume(cli, output, *flags).refused(f"another {cause}")
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize("other", ["model", "adapter_path"])
def test_stored_jobs_and_priors_refuse_other_weights(cli, monkeypatch, other):
    same = json.loads(Path("labels.csv.prior.json").read_text())["made_with"]
    digests = {"model": same["model"], "adapter_path": None, other: "retrained"}
    monkeypatch.setattr("outlines_mlx.cli.migration.file_digests", lambda _: digests)
    cause = "another --" + other.replace("_", "-")
    assert resume(cli, "scores.jsonl").refused(cause)
    assert cli("choice", "Hi", *CHOICES, "--prior", "labels.csv.prior.json").refused(cause)


def test_a_stored_prior_refuses_another_scale(cli):
    ranked = ["choice", "Hi", *CHOICES, "--prior", "05f3e33/labels.csv.prior.json"]
    assert cli(*ranked, "--by", "byte_mean").refused("estimated with another --by")
    assert cli(*ranked, "--no-end").refused("estimated with another --end")


@pytest.fixture
def calibrations(library):
    """Those that `evaluate --save` wrote, as if of this machine's random weights."""
    for path in Path("05f3e33").glob("*.calibration.json"):
        stored = json.loads(path.read_text())
        stored["made_with"] |= library._encoder.origin
        path.write_text(json.dumps(stored))


def test_a_stored_calibration_holds_for_its_own_flags_alone(cli, calibrations):
    rank = ["choice", *CHOICES, "--calibration", "05f3e33/labels.calibration.json"]
    job = [*rank, *files("input.jsonl"), "--template", "Say:{text}"]
    same = ["--by", "byte_mean", "--system", "Brief."]
    assert "accepted" in cli(*rank, "Hi", *same, "--json").json
    assert cli(*job, *same, "--template", "{text}").refused("another --template")
    assert cli(*job, *same, "--system", "Long.").refused("another --system")
    assert cli(*job, *same, "--by", "token_mean").refused("another --by")
    assert cli(*job, *same, "--no-end").refused("another --end")
    assert cli(*job, *same).status == 3
    measure = ["evaluate", "--label-column", "label", *rank[-2:], "--json"]
    assert cli(*measure, "out.jsonl").json["count"] == 3
    assert cli(*measure, "labels.jsonl").refused("another --template")


def test_a_stored_calibration_of_records_keeps_its_fields_unranked(cli, calibrations, library):
    extract = ["generate", "Hi", "--schema", "schema.json", "--json"]
    extract += ["--calibration", "05f3e33/records.calibration.json"]
    unranked = library.complete("Hi", SCHEMA, rank_fields=False).to_dict()
    assert_same(cli(*extract).json["tokens"], unranked["tokens"])
    assert cli(*extract, "--rank-fields").refused("another --rank-fields")
    assert cli(*extract, "--top-k", 3).refused("another --top-k")
    calibration = outlines_mlx.load_calibration(extract[-1])
    assert calibration.apply(library.complete("Hi", SCHEMA, rank_fields=False))
    with pytest.raises(ValueError, match="another rank_fields"):
        calibration.apply(library.complete("Hi", SCHEMA))


def test_a_stored_calibrated_table_gains_a_column_of_reasons(cli, calibrations):
    output, calibration = "05f3e33/calibrated.csv", Path("05f3e33/labels.calibration.json")
    job = json.loads((job_file := Path(output + ".job.json")).read_text())
    job["settings"]["calibration"] = hashlib.sha256(calibration.read_bytes()).hexdigest()
    job_file.write_text(json.dumps(job))
    before = read_output(output)
    flags = ["--by", "byte_mean", "--system", "Brief.", "--template", "Say:{text}"]
    job = ["choice", *CHOICES, *flags, *files("input.jsonl", output)]
    assert cli(*job, "--calibration", calibration).status == 3
    *old, new = read_output(output)
    assert old == [row | {"reason": ""} for row in before]
    assert (new["accepted"], new["reason"]) == ("false", "uncertified")
