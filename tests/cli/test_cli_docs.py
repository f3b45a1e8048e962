"""The examples in the manual and in `--help` run and print what is shown; every flag is named."""

import csv
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from cli_support import SCHEMA, read_output

from outlines_mlx.cli import arguments

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
TICKETS, LABELS = re.findall(r"```csv\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.real_model
def test_the_examples_print_what_is_shown(smollm, cli, monkeypatch):
    monkeypatch.setattr("outlines_mlx.loading.load", lambda *args, **kwargs: smollm)
    Path("tickets.csv").write_text(TICKETS)
    examples = re.findall(r"```sh\noutlines-mlx ([^`]*)```\n\n```text\n([^`]*)```", MANUAL)
    assert len(examples) == 2
    monkeypatch.setenv("NO_COLOR", "1")
    for (command, shown), is_terminal in zip(examples, [True, False], strict=True):
        monkeypatch.setattr(sys.stdout, "isatty", lambda answer=is_terminal: answer)
        assert cli(*shlex.split(command.replace("\\\n", ""))).out == shown
    for row, shown in zip(
        read_output("labels.csv"), csv.DictReader(LABELS.splitlines()), strict=True
    ):
        written, rounded = (float(each.pop("probability") or 0) for each in (row, shown))
        coverage, rough = (float(each.pop("coverage") or 0) for each in (row, shown))
        assert coverage == pytest.approx(rough, rel=0.3, abs=0)
        assert (row, written) == (shown, pytest.approx(rounded, abs=0.011))


def test_the_examples_run(cli):
    Path("ticket.json").write_text(json.dumps(SCHEMA))
    Path("topics.txt").write_text("billing\nshipping\n")
    Path("questions.yaml").write_text(*re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL))
    Path("more.jsonl").write_text('{"text": "Hello"}\n')
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}\n')
    Path("tickets.csv").write_text(TICKETS.removesuffix(",shipping\n"))
    Path("team.yaml").write_text("team: {question: Which, options: [billing, shipping]}")
    labelled = "".join(f"Order {n},{('billing', 'shipping')[n % 2]}\n" for n in range(16))
    Path("labelled.csv").write_text("text,topic\n" + labelled)
    script = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "")
    lines = script.splitlines()
    assert len(lines) > 10
    shown = arguments.build_parser().format_help()
    for line in lines + re.findall(r"^  (outlines-mlx .*)", shown, re.MULTILINE):
        _, words = re.split(r"outlines[-_]mlx ", line)  # The launcher has tests of its own.
        done = cli(*shlex.split(words))
        is_cut_short = line.endswith("--max-tokens 1")  # To show --retry-failed.
        assert done.status == (3 if is_cut_short else 0), (line, done.err)


@pytest.mark.parametrize(
    "command", ["choice", "decide", "evaluate", "fit", "generate", "run", "score", "serve"]
)
def test_every_flag_is_named(command, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([command, "--help"])
    flags = set(re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert len(flags) > 5
    assert flags <= set(re.findall(r"--(?:no-)?([a-z-]+)", MANUAL))
