"""The code in the README, the docs and examples/ runs. The server and CLI pages have own tests."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from outlines_mlx.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
TESTED_APART = ("server.md", "clients.md", "cli.md")
PAGES = sorted({*(ROOT / "docs").glob("*.md")} - {ROOT / "docs" / it for it in TESTED_APART})
NUMBER = r"-?\d+\.?\d*(?:e-?\d+)?"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def assert_reads_the_same(printed, shown):
    printed = re.sub(r"\x1b\[[\d;]*m", "", printed)

    def words(text):
        return re.findall(r"[A-Za-z_]+", re.sub(NUMBER, " ", text))

    def numbers(text):
        return [float(each) for each in re.findall(NUMBER, text)]

    assert words(printed) == words(shown)
    assert numbers(printed) == pytest.approx(numbers(shown), rel=0.02, abs=0.011)


@pytest.mark.real_model
def test_the_readme_prints_what_it_shows(smollm, monkeypatch, capsys):
    monkeypatch.setattr("outlines_mlx.loading.load", lambda *args, **kwargs: smollm)
    command_output, code_output = blocks(README, "text")
    command = re.search(r"outlines-mlx (choice .*?[^\\])\n", README, re.DOTALL)[1]
    with monkeypatch.context() as terminal:
        terminal.setattr("sys.stdout.isatty", lambda: True)
        terminal.setenv("NO_COLOR", "1")
        assert not main(shlex.split(command.replace("\\\n", " ")))
    assert_reads_the_same(capsys.readouterr().out, command_output)
    (code,) = blocks(README, "python")
    exec(compile(code, "README.md", "exec", dont_inherit=True), {"__name__": "readme"})
    assert_reads_the_same(capsys.readouterr().out, code_output)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p.read_text("utf-8"), "python")], ids=lambda p: p.name
)
def test_the_code_of_a_page_runs(page, model, monkeypatch):
    monkeypatch.setattr("outlines_mlx.loading.load", lambda name: model)
    code = "\n".join(blocks(page.read_text(encoding="utf-8"), "python"))
    exec(code, {})


@pytest.mark.parametrize(
    ("example", "lines"),
    [("classify", 3), ("extract", 4), ("continuations", 4), ("perplexity", 5), ("best_strings", 6)],
)
def test_an_example_prints_a_line_for_each_result(example, lines, checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [example, str(checkpoint)])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("\n") == lines


def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(
            r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")
        ):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
                assert anchor in [each.lower().replace(" ", "-") for each in headings]
