"""Saving keeps what was there: a file's permissions, its links, and on failure its content."""

import errno
import os
from pathlib import Path

import pytest
from cli_support import CHOICES, files

from outlines_mlx.calibration import stored
from outlines_mlx.files import write_text

EVALUATE = ["evaluate", "out.jsonl", "--label-column", "label"]
WRITERS = {
    "out.jsonl.job.json": ["choice", *files(), *CHOICES],
    "page.html": ["score", "hi", "--html", "page.html"],
    "report.html": [*EVALUATE, "--html", "report.html"],
    "it.json": [*EVALUATE, "--save", "it.json"],
}


@pytest.fixture(params=WRITERS)
def saved(request, cli, reviews):
    """A file that a command has written."""
    cli("choice", *files(), *CHOICES)
    assert cli(*WRITERS[request.param]).status == 0
    return Path(request.param)


def test_a_file_that_is_saved_again_keeps_its_mode_and_its_link(cli, saved):
    kept = saved.rename("kept")
    saved.symlink_to(kept)
    for mode in (0o600, 0o664):
        kept.chmod(mode)
        before = kept.stat().st_ino
        assert cli(*WRITERS[saved.name]).status == 0
        assert (saved.is_symlink(), kept.stat().st_mode & 0o777) == (True, mode)
        assert kept.stat().st_ino != before or saved.name.endswith("job.json")  # Saved twice.


def test_a_full_disk_names_the_file_and_leaves_the_old_one(cli, saved, folder, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    done = cli(*WRITERS[saved.name])
    assert done.status == 1
    assert f"error: {saved}: No space left" in done.err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_file_that_we_did_not_write_needs_overwrite(cli, saved):
    Path("out.jsonl" if saved.name.endswith("job.json") else saved).unlink()
    saved.write_text("<!doctype html><title>My notes</title>")
    done = cli(*WRITERS[saved.name])
    assert done.status in (1, 2) and "--overwrite" in done.err
    assert "My notes" in saved.read_text()
    assert cli(*WRITERS[saved.name], "--overwrite").status == 0
    assert "My notes" not in saved.read_text()


def test_a_new_file_has_the_usual_mode_and_spares_its_neighbours():
    Path("it.json.tmp").write_text("mine")
    stored.save("it.json", "decider", {})
    assert Path("it.json.tmp").read_text() == "mine"
    assert Path("it.json").stat().st_mode == Path("it.json.tmp").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_text(Path("pipe"), "é")
        assert (reader.read(), Path("pipe").is_fifo()) == ("é".encode(), True)
