import csv
import io
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from outlines_mlx import loading
from outlines_mlx.cli import main

_models = {}
_load = loading.load


def _load_once(name, **settings):
    """Keyed by the files too, since tests replace weights under the same name."""
    key = repr((name, settings, [file.stat().st_mtime_ns for file in Path(name).glob("*")]))
    if key not in _models:
        _models[key] = _load(name, **settings)
    return _models[key]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 3), self.err
        return json.loads(self.out)

    def refused(self, *words, status=1):
        """Whether this is one line of error that has all of `words`."""
        assert (self.status, self.out, self.err.count("\n")) == (status, "", 1), self
        return all(word in self.err for word in words)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(checkpoint, capsys, monkeypatch):
    """Runs a command in this process, on the tiny checkpoint unless it names another model."""
    monkeypatch.setattr(loading, "load", _load_once)

    def run(command, *flags, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        model = ["--model", str(checkpoint)] * (command != "evaluate")
        status = main([command, *model, *map(str, flags)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def library(checkpoint):
    """The model that commands run on, to ask directly."""
    return _load(checkpoint)


@pytest.fixture
def reviews():
    """`reviews.csv`, with twelve rows. Returns them."""
    words = "the quick brown fox jumps over the lazy dog and sleeps on".split()  # noqa: SIM905
    rows = [
        {"id": f"{n:03}", "text": " ".join(words[n:] + words[: n // 2]), "label": label}
        for n, label in enumerate(["red", "green", "blue"] * 4)
    ]
    rows[4]["text"] = 'a "café",\non two lines'
    with open("reviews.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return rows
