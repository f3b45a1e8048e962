"""Nothing is lost, repeated, mixed or overwritten."""

import errno
import fcntl
import json
import os
import signal
from pathlib import Path

import mlx.core as mx
import pytest
import tiny
from cli_support import CHOICES, SCHEMA, assert_same, files, read_output
from hypothesis import given, settings
from hypothesis import strategies as st

from outlines_mlx.cli.jobs.job import FileJob
from outlines_mlx.cli.jobs.output import OutputFile
from outlines_mlx.tasks import Rank, Task

JOB = ["choice", *files(), *CHOICES]


def snapshot():
    return {file.name: file.read_bytes() for file in Path().iterdir() if file.is_file()}


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("task", [["choice", *CHOICES, "--label-column", "label"], ["score"]])
def test_output_cut_at_any_byte_resumes_to_the_same_result(cli, reviews, task, output):
    with open("reviews.csv", "a") as file:
        file.write("012,,red\n013,after a bad row,red\n")
    command = [*task, *files(output=output), "--json"]
    summary, expected, whole = cli(*command).json, read_output(output), Path(output).read_bytes()

    @settings(max_examples=15)
    @given(st.integers(0, len(whole)), st.sampled_from([b"", b"\0" * 9]))
    def resumes(size, left_by_a_power_cut):
        kept = whole[:size]
        tail = left_by_a_power_cut if whole.index(b"\n") < size < len(whole) else b""
        Path(output).write_bytes(kept + tail)
        assert_same(cli(*command).json, summary)
        assert_same(read_output(output), expected)
        assert Path(output).read_bytes().startswith(kept[: max(0, kept.rfind(b"\n"))])

    resumes()


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "out.jsonl")


@pytest.mark.parametrize(
    ("mishap", "status", "cause"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, "interrupted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "SIGTERM"),
        (fill_the_disk, 1, "out.jsonl: No space left"),
    ],
)
def test_a_stopped_job_says_so_and_resumes_with_its_prior(
    cli, reviews, monkeypatch, mishap, status, cause
):
    cli("choice", *files(output="calm.jsonl"), *CHOICES, "--prior", "batch")
    append = OutputFile.append

    def append_until_row_five(self, record):
        if record.startswith(b'{"row": 5,'):
            append(self, record[:50])
            mishap()
        append(self, record)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", append_until_row_five)
        stopped = cli(*JOB, "--prior", "batch")
    assert stopped.status == status
    assert cause in stopped.err
    assert "unfinished, with 5 of 12 rows" in stopped.err
    assert json.loads(Path("out.jsonl.job.json").read_text())["finished"] is False

    monkeypatch.delattr(FileJob, "_estimate_prior")
    assert cli(*JOB, "--prior", "batch").status == 0
    assert_same(read_output(), read_output("calm.jsonl"))
    assert json.loads(Path("out.jsonl.job.json").read_text())["finished"] is True


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--choice", "mauve"], "list of choices"),
        (["--template", "Say: {text}"], "--template"),
        (["--column", "label"], "--column"),
        (["--by", "token_mean"], "--by"),
        (["--no-chat"], "--chat"),
        (["--top", 1], "--top"),
        (["--prior", "batch"], "--prior"),
        (["--dtype", "float16"], "--dtype"),
    ],
)
def test_other_settings_are_refused(cli, reviews, flags, cause):
    cli(*JOB)
    before = snapshot()
    assert cli(*JOB, *flags).refused(f"another {cause};", "--overwrite")
    assert snapshot() == before


def test_a_dropped_flag_is_another_setting(cli, reviews):
    cli(*JOB, "--by", "token_mean")
    assert cli(*JOB).refused("another --by")


def test_another_input_is_refused_until_overwrite_is_given(cli, reviews):
    cli(*JOB)
    Path("reviews.csv").write_text("text\nsomething else\n")
    before = snapshot()
    assert cli(*JOB).refused("another --input")
    assert cli(*JOB, "--overwrite", "--model", ".").refused("cannot load")
    assert snapshot() == before
    assert cli(*JOB, "--overwrite").status == 0
    assert [line["input"] for line in read_output()] == [{"text": "something else"}]


def test_a_replaced_picture_is_noticed_and_a_broken_one_may_be_mended(cli, library, monkeypatch):
    def by_size(self, prompt):
        if not (size := len(prompt[0]["content"][0]["image"].read_bytes())):
            raise ValueError("it is damaged")
        return Task.encode(self, "a" * size)

    monkeypatch.setattr("outlines_mlx.cli.models.load", lambda _: library)
    monkeypatch.setattr(Rank, "encode", by_size)
    Path("in.csv").write_text("photo\na.png\nb.png\n")
    Path("a.png").write_text("one")
    Path("b.png").write_text("")
    job = ["choice", *files("in.csv"), *CHOICES, "--image-column", "photo", "--template", "What?"]
    assert cli(*job).status == cli(*job).status == 3
    Path("a.png").write_text("two")
    before = snapshot()
    assert cli(*job).refused("the picture a.png has changed", "--overwrite")
    assert cli(*job, "--retry-failed").refused("row 0 has a result, but its input has changed")
    assert snapshot() == before
    Path("a.png").write_text("one")
    Path("b.png").write_text("mended")
    assert cli(*job).refused("the picture b.png has changed", "--retry-failed")
    assert cli(*job, "--retry-failed").status == cli(*job).status == 0


def test_a_new_job_ranks_fields(cli, reviews):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    job = ["generate", *files(), "--schema", "schema.json"]
    cli(*job)
    assert cli(*job, "--rank-fields").status == cli(*job).status
    assert cli(*job, "--no-rank-fields").refused("another --rank-fields")


def test_weights_and_adapters_are_known_by_content(cli, reviews):
    def train_adapter(seed):
        weights = {"model.layers.1.self_attn.q_proj.lora_b": mx.full((2, 32), seed / 10)}
        weights["model.layers.1.self_attn.q_proj.lora_a"] = mx.full((32, 2), 0.1)
        mx.save_safetensors("lora/adapters.safetensors", weights)

    Path("lora").mkdir()
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    Path("lora/adapter_config.json").write_text(
        json.dumps({"num_layers": 1, "lora_parameters": lora})
    )
    train_adapter(1)
    tiny.save_checkpoint("mine")
    command = [*JOB, "--adapter-path", "lora"]
    assert cli(*command, "--model", "mine").status == 0
    Path("mine").rename("moved")
    assert cli(*command, "--model", "moved").status == 0
    for file, cause in [
        ("lora/adapter_config.json", "--adapter-path"),
        ("moved/config.json", "--model"),
        ("moved/tokenizer.json", "--model"),
    ]:
        Path(file).write_text((text := Path(file).read_text()) + " ")
        assert cli(*command, "--model", "moved").refused(f"another {cause}")
        Path(file).write_text(text)
    train_adapter(2)
    assert cli(*command, "--model", "moved").refused("another --adapter-path")
    tiny.save_checkpoint("moved", num_hidden_layers=3)
    assert cli(*JOB, "--model", "moved").refused("another --model")


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("out.jsonl", lambda lines: lines[:3] + lines[4:], "edited at row 3"),
        ("out.jsonl", lambda lines: [*lines, b"my notes"], "edited after its last row"),
        ("out.jsonl.job.json", lambda lines: lines[:3], "is damaged"),
        ("out.jsonl.job.json", lambda lines: [b'{"version": 3}'], "has version 3"),
    ],
)
def test_edited_files_are_left_alone(cli, reviews, name, edit, cause):
    cli(*JOB)
    Path(name).write_bytes(b"".join(edit(Path(name).read_bytes().splitlines(keepends=True))))
    before = snapshot()
    assert cli(*JOB).refused(cause)
    assert snapshot() == before


def test_files_that_no_job_made_are_left_alone(cli, reviews):
    Path("mine.jsonl").write_text("mine")
    Path("out.jsonl.prior.json").write_text("{}")
    before = snapshot()
    assert cli("score", *files(output="mine.jsonl")).refused("no record says what made it")
    assert cli(*JOB, "--prior", "batch").refused("out.jsonl.prior.json exists")
    assert cli("score", *files(output="./reviews.csv"), "--overwrite").refused("--input", status=2)
    assert snapshot() == before


def test_two_jobs_cannot_write_one_file(cli, reviews):
    with open("out.jsonl", "ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert cli(*JOB).refused("another job is writing")


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_output_that_is_replaced_under_a_job_is_not_called_finished(
    cli, reviews, monkeypatch, is_saved_again
):
    append = OutputFile.append

    def append_after_an_editor(self, record):
        if record.startswith(b'{"row": 5,'):
            so_far = self.path.read_bytes()
            self.path.unlink()
            if is_saved_again:
                self.path.write_bytes(so_far)
        append(self, record)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", append_after_an_editor)
        assert cli(*JOB).refused("out.jsonl was removed or changed")
    assert json.loads(Path("out.jsonl.job.json").read_text())["finished"] is False
    assert cli(*JOB).status == 0
    assert [line["input"] for line in read_output()] == reviews


def test_input_that_changes_under_a_job_stops_it(cli, reviews, monkeypatch):
    begin = OutputFile.begin

    def begin_and_edit(*arguments, **facts):
        begin(*arguments, **facts)
        Path("reviews.csv").write_text("id,text,label\n")

    monkeypatch.setattr(OutputFile, "begin", begin_and_edit)
    assert cli(*JOB).refused("reviews.csv changed while the job was running")
