"""Real processes: a job that is killed or cannot write, and ranks on loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import CHOICES, assert_same, files, read_output

ROWS = 150

# The kernel lets the file grow to the limit, in the middle of a row. Python ignores the signal that
# follows, so the write fails as on a full disk; with the default restored, the signal kills.
LIMITED = """if True:
    import resource, signal, sys
    from outlines_mlx.cli import main
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 40_000))
    assert main() == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    main()
"""

# Rank 1 works in a folder of its own, as on another machine, and is killed if it has a `fuse`.
RANK = """if True:
    import os, signal, sys
    from outlines_mlx.cli import main
    from outlines_mlx.cli.jobs.formats import JsonLinesFormat
    if os.environ["MLX_RANK"] == "1":
        os.chdir("elsewhere")
        encode = JsonLinesFormat.rest
        def encode_or_die(self, row, outcome):
            if row.number > 70 and os.path.exists("fuse"):
                os.kill(os.getpid(), signal.SIGKILL)
            return encode(self, row, outcome)
        JsonLinesFormat.rest = encode_or_die
    sys.exit(main())
"""


@pytest.fixture
def job(cli, checkpoint):
    """A command, whose undisturbed result is in `calm.jsonl`."""
    texts = [f"{'the fox ' * (n % 5)}{n}" if n != 41 else "" for n in range(ROWS)]
    Path("elsewhere").mkdir()
    for name in ("in.json", "elsewhere/in.json"):
        Path(name).write_text(json.dumps(texts))
    command = ["choice", *files("in.json"), *CHOICES, "--prior", "batch", "--json"]
    assert cli(*command, "--output", "calm.jsonl").status == 3
    return [*command, "--model", str(checkpoint)]


def run(*words):
    return subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, input="", timeout=180
    )


def launch(command):
    Path("rank.py").write_text(RANK)
    ring = ["--backend", "ring", "-n", "2", "-p", str(two_free_ports())]
    launcher = Path(sys.executable).with_name("mlx.launch")
    return run(launcher, *ring, "--", sys.executable, "rank.py", *command)


def two_free_ports():
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            return port


def test_two_ranks_answer_questions(cli, checkpoint, job):
    for folder in (".", "elsewhere"):
        Path(folder, "questions.json").write_text('{"fox": "Is there a fox?"}')
    command = ["decide", *files("in.json"), "--questions", "questions.json", "--json"]
    assert cli(*command, "--output", "alone.jsonl").status == 3
    done = launch([*command, "--model", str(checkpoint)])
    assert json.loads(done.stdout)["failed"] == 1, done.stderr
    assert_same(read_output(), read_output("alone.jsonl"))


def test_a_job_killed_in_mid_write_is_finished_by_two_ranks(job):
    killed = run("-c", LIMITED, *job)
    assert killed.returncode < 0
    assert "out.jsonl: File too large; the job is unfinished" in killed.stderr
    assert Path("out.jsonl").stat().st_size == 40_000

    done = launch(job)
    assert json.loads(done.stdout)["rows"] == ROWS, done.stderr
    assert_same(read_output(), read_output("calm.jsonl"))
    assert [file.name for file in Path("elsewhere").iterdir()] == ["in.json"]


def test_a_job_that_loses_a_rank_says_so_and_is_finished_by_one(cli, job):
    Path("elsewhere/fuse").touch()
    broken = launch(job)
    assert f"the job is unfinished, with 64 of {ROWS} rows" in broken.stderr
    assert json.loads(Path("out.jsonl.job.json").read_text())["finished"] is False

    assert cli(*job).json["rows"] == ROWS
    assert_same(read_output(), read_output("calm.jsonl"))


def test_two_ranks_retry_the_rows_that_failed(cli, job):
    command = [word for word in job if word not in ("--prior", "batch")]
    assert cli(*command, "--output", "plain.jsonl").json["failed"] == 1
    assert 1 < cli(*command, "--context-length", 24).json["failed"] < ROWS
    done = launch([*command, "--retry-failed"])
    assert json.loads(done.stdout)["failed"] == 1, done.stderr
    assert_same(read_output(), read_output("plain.jsonl"))


def test_ranks_with_different_inputs_do_no_work(cli, job, monkeypatch):
    def gather(_group, value):
        return [value, value | {"input": "another digest"} if "input" in value else None]

    monkeypatch.setattr("outlines_mlx.cli.jobs.processes.ProcessGroup.gather", gather)
    assert cli(*job).refused("rank 1 has another --input than rank 0")
    assert not Path("out.jsonl").exists()
