"""An option is declared once, and the library, the command line and the server all take it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import outlines_mlx
from outlines_mlx import options

USE = """if True:
    import outlines_mlx
    from outlines_mlx.cli import arguments
    from outlines_mlx.cli.commands import GenerateCommand
    from outlines_mlx.options import CompleteOptions, Options
    from outlines_mlx.server.completions import CompletionBody
    from outlines_mlx.server.backend import Backend
    import tiny

    def parse(given):
        return Options.parse(given, CompleteOptions)

    typed = GenerateCommand(arguments.parse(["generate", "--patience", "4"])).options
    backend = Backend(tiny.toy({}), "toy", True, None, None, None, {})
    sent = CompletionBody(prompt="hi", patience=5).prepare(backend)[0].options
    print(parse({}).patience, parse(typed).patience, sent.patience)
    arguments.parse(["generate", "--help"])
"""


def test_two_lines_add_an_option_everywhere(tmp_path):
    shutil.copytree(Path(outlines_mlx.__file__).parent, tmp_path / "outlines_mlx")
    source = Path(options.__file__).read_text()
    declared = '    patience: int = _option(3, at_least(1), "how long to wait", served=True)\n'
    source = source.replace("    retries: int\n", "    retries: int\n    patience: int\n")
    source = source.replace("    retries: int = ", declared + "    retries: int = ")
    (tmp_path / "outlines_mlx" / "options.py").write_text(source)
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": path, "COLUMNS": "100"}
    done = subprocess.run(
        [sys.executable, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith("3 4 5\n"), done.stderr
    assert "--patience N how long to wait (default: 3)" in " ".join(done.stdout.split())


def test_every_option_is_declared_and_taken_by_some_call():
    calls = [getattr(options, f"{call}Options") for call in ("Complete", "Rank", "Score", "Search")]
    assert {name for call in calls for name in call.__annotations__} == set(options.OPTIONS)
