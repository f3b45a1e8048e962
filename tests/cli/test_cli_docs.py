"""The examples in the manual and in `--help` run, and the manual names every flag."""

import json
import re
import shlex
from pathlib import Path

import pytest
from cli_support import SCHEMA

from outlines_mlx.cli import arguments

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()


def test_the_examples_run(cli):
    Path("ticket.json").write_text(json.dumps(SCHEMA))
    Path("topics.txt").write_text("billing\nshipping\nother\n")
    Path("more.jsonl").write_text('{"text": "Hello"}\n')
    Path("tickets.csv").write_text(
        "subject,text,topic,reply\nBill,Charged twice,billing,Sorry\nBox,It is late,shipping,Soon\n"
    )
    script = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "")
    lines = script.splitlines()
    assert len(lines) > 10
    shown = arguments.build_parser().format_help()
    for line in lines + re.findall(r"^  (outlines-mlx .*)", shown, re.MULTILINE):
        _, words = re.split(r"outlines[-_]mlx ", line)  # The launcher has tests of its own.
        done = cli(*shlex.split(words))
        assert done.status == 0, (line, done.err)


@pytest.mark.parametrize("command", ["choice", "generate", "score", "serve"])
def test_every_flag_is_named(command, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([command, "--help"])
    flags = set(re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert "model" in flags
    assert flags <= set(re.findall(r"--(?:no-)?([a-z-]+)", MANUAL))
