"""Commands on one prompt give what the library gives."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from cli_support import CHOICES, COLOURS, SCHEMA, assert_same, files
from outlines.types import CFG, Regex

import outlines_mlx
from outlines_mlx.cli import main


@pytest.fixture
def terminal(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def run(*words):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        return cli(*words)

    return run


def without_colours(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def test_help_and_mistakes_need_no_heavy_import():
    script = """if True:
        import contextlib, runpy, sys
        for sys.argv[1:] in (["choice", "--help"], ["generate", "hi", "--top-p", "7"]):
            with contextlib.suppress(SystemExit):
                runpy.run_module("outlines_mlx", run_name="__main__")
        print({"mlx", "transformers", "outlines"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--choices-file" in done.stdout
    assert done.stdout.endswith("set()\n")
    assert done.stderr == "outlines-mlx: error: --top-p must be above 0 and at most 1, not 7.0\n"


def test_piped_choice_is_a_line_for_each_label(cli, library):
    lines = [line.split("\t") for line in cli("choice", "Colour?", *CHOICES).out.splitlines()]
    assert_same(lines, [[each.text, each.probability] for each in library.rank("Colour?", COLOURS)])


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--by", "byte_mean", "--no-end"], {"by": "byte_mean", "end": False}),
        (["--no-chat", "--top-logprobs", 2], {"chat": False, "top_logprobs": 2}),
        (["--prior", "prior.json"], {"prior": {"red": -30, "green": 0, "blue": 1.5}}),
    ],
)
def test_choice_flags_are_the_librarys_options(cli, library, flags, options):
    Path("prior.json").write_text(json.dumps(options.get("prior")))
    expected = library.rank("Colour?", COLOURS, **options).to_dict()
    assert_same(cli("choice", "Colour?", *CHOICES, "--json", *flags).json, expected)


def test_top_keeps_the_probabilities_of_the_whole_ranking(cli, library):
    ranking = outlines_mlx.from_dict(cli("choice", "Colour?", *CHOICES, "--top", 1, "--json").json)
    best = library.rank("Colour?", COLOURS).best
    assert [(c.text, c.probability) for c in ranking] == [
        (best.text, pytest.approx(best.probability, abs=1e-4))
    ]


def test_abstaining_prints_no_label(cli):
    flags = ["choice", "Colour?", *CHOICES, "--by", "byte_mean", "--min-probability"]
    unsure = cli(*flags, 1)
    assert (unsure.status, unsure.out) == (0, "")
    assert "abstained" in unsure.err
    assert cli(*flags, 1, "--json").json["abstained"] is True
    assert cli(*flags, 0.3, "--json").json["abstained"] is False


@pytest.mark.parametrize(
    ("flags", "output_type", "options"),
    [
        (["--max-tokens", 6], None, {"max_tokens": 6}),
        (
            ["--regex", "[a-z]{5}", "--temperature", 0.8, "--top-k", 9, "--seed", 3],
            Regex("[a-z]{5}"),
            {"temperature": 0.8, "top_k": 9, "seed": 3},
        ),
        (["--schema", "schema.json"], SCHEMA, {"rank_fields": True}),
        (["--schema", "schema.json", "--no-rank-fields"], SCHEMA, {"rank_fields": False}),
        (["--grammar", "sum.lark"], CFG('start: /[0-9]/ "+" /[0-9]/'), {}),
        (
            ["--max-tokens", 3, "--logit-bias", "70=99"],
            None,
            {"max_tokens": 3, "logit_bias": {70: 99}},
        ),
    ],
)
def test_generate_flags_are_the_librarys_options(cli, library, flags, output_type, options):
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    Path("sum.lark").write_text('start: /[0-9]/ "+" /[0-9]/')
    expected = library.complete("Write.", output_type, **options)
    assert_same(cli("generate", "Write.", "--json", *flags).json, expected.to_dict())
    assert cli("generate", "Write.", *flags).out == expected.text + "\n"


def test_score_reads_standard_input_and_takes_a_prompt(cli, library):
    piped = cli("score", "--json", stdin="café\r\nau lait\r\n".encode("utf-16"))
    assert_same(piped.json, library.score("café\nau lait").to_dict())
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Colour?"}]
    shown = cli("score", "red", "--prompt", "Colour?", "--system", "Be brief.", "--end").out
    figures = dict(line.split("\t") for line in shown.splitlines())
    expected = library.score("red", prompt=chat, end=True)
    assert float(figures["perplexity"]) == pytest.approx(expected.perplexity, rel=1e-3)


def test_loader_flags_reach_the_model(cli, checkpoint):
    Path("chat.jinja").write_text("Q: {{ messages[0].content }} A:")
    flags = ["--chat-template", "chat.jinja", "--end-token", "70", "--dtype", "float16"]
    model = outlines_mlx.loading.load(
        str(checkpoint),
        chat_template="Q: {{ messages[0].content }} A:",
        end_tokens=[70],
        dtype="float16",
    )
    assert_same(
        cli("choice", "hi", *CHOICES, *flags, "--json").json, model.rank("hi", COLOURS).to_dict()
    )


def test_html_is_the_token_view(cli):
    result = cli("score", "<script>", "--html", "view.html", "--json").json
    assert Path("view.html").read_text() == outlines_mlx.from_dict(result).to_html()


def test_terminal_shows_bars_and_obeys_no_text(terminal):
    labels = ["[bold]red[/]", "\x1b[2Jblue", ":smile:"]
    shown = terminal("choice", "Colour?", *(f"--choice={each}" for each in labels)).out
    assert "█" in shown
    assert "\x1b" not in without_colours(shown)
    assert all(each in shown for each in ["[bold]red[/]", r"\x1b[2Jblue", ":smile:"])


def test_terminal_streams_colours_and_lists_fields(terminal, library):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    shown = terminal("generate", "Write.", "--schema", "schema.json", "--top-logprobs", 2).out
    expected = library.complete("Write.", SCHEMA, rank_fields=True)
    assert shown.startswith("\x1b[")
    plain = without_colours(shown)
    assert plain.startswith(expected.text + "\n")
    assert re.search(rf"customer/paid .* {expected.fields['/customer/paid'].confidence:.1%}", plain)
    assert "alternatives" in plain


def test_standard_input_in_another_encoding_needs_its_name(cli):
    piped = "a\nprzesyłka".encode("cp1250")
    assert cli("score", stdin=piped).refused("standard input, line 2", "--encoding")
    assert (
        cli("score", "--json", "--encoding", "cp1250", stdin=piped).json["text"] == "a\nprzesyłka"
    )


def test_a_file_name_in_place_of_the_text_is_refused(cli, reviews):
    assert cli("score", "reviews.csv").refused("use < or --input", status=2)
    assert cli("score", stdin=b"reviews.csv").status == 0
    assert cli("score", "word " * 99).err == ""


def test_json_stays_valid_where_the_locale_lacks_its_characters(cli, monkeypatch):
    Path("schema.json").write_text(json.dumps({"const": "é€😀"}))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
        assert cli("generate", "hi", "--schema", "schema.json").status == 0
        assert json.loads(written.getvalue()) == "é€😀"


@pytest.mark.parametrize(("name", "status"), [("stdout", 141), ("stderr", 3)])
def test_a_reader_that_has_left_does_not_spoil_a_job(cli, monkeypatch, name, status):
    Path("in.csv").write_text("Title\ntext,id\nhi,1\n,2\n")
    reader, writer = os.pipe()
    os.close(reader)
    # Closing flushes, as Python does on exit.
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, name, pipe)
        assert cli("score", *files("in.csv")).status == status
    assert json.loads(Path("out.jsonl.job.json").read_text())["finished"] is True


def test_closed_standard_input_is_an_empty_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["score"]) == 1
    sys.stdin.close()
    assert capsys.readouterr().err == "outlines-mlx: error: the text is empty\n"


def test_serve_passes_its_flags_on(cli, checkpoint, monkeypatch):
    calls = []
    server = pytest.importorskip("outlines_mlx.server")
    monkeypatch.setattr(server, "serve", lambda model, **flags: calls.append((type(model), flags)))
    assert cli("serve", "--port", 9000, "--api-key", "k").status == 0
    flags = {"host": "127.0.0.1", "port": 9000, "api_key": "k", "name": str(checkpoint)}
    flags |= {"rank_fields": True, "decider": None, "calibration": None}
    assert calls == [(outlines_mlx.Model, flags)]
    cli("serve", "--no-rank-fields")
    assert calls[1][1]["rank_fields"] is False


def test_serve_sizes_the_caches(cli, monkeypatch):
    models = []
    monkeypatch.setattr("outlines_mlx.server.serve", lambda model, **_: models.append(model))
    cli("serve", "--prefix-cache-bytes", "0", "--batch-bytes", "1.5GB")
    assert (models[0].prefix_cache.max_bytes, models[0].batch_bytes) == (0, 1_500_000_000)
    assert "such as 4GB" in cli("serve", "--prefix-cache-bytes", "lots").err
    assert "kv_bits cannot be used" in cli("serve", "--kv-bits", "8").err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["choice", "hi"], "--choices-file is required"),
        (["choice", "hi", "--choice", "a,b"], "only one choice"),
        (["choice", "hi", *CHOICES, "--min-probability", "80"], "between 0 and 1"),
        (["choice", "hi", *CHOICES, "--prior", "batch"], "needs --input"),
        (["choice", "hi", *CHOICES, "--temperature", "1"], "needs --thinking"),
        (["choice", "hi", *CHOICES, "--label-column", "x"], "--label-column needs --input"),
        (["generate", "hi", "--top", "3"], "unrecognized arguments: --top"),
        (["generate", "hi", "--seed", "1"], "--seed needs --temperature"),
        (["generate", "hi", "--rank-fields"], "needs --schema"),
        (["generate", "hi", "--max-tokens", "0"], "--max-tokens must be"),
        (["generate", "hi", "--html", "no/view.html"], "no folder"),
        (["generate", "hi", *files()], "not both"),
        (["generate", *files(), "--html", "view.html"], "--html cannot be used with --input"),
        (["generate", *files(output="out.xlsx")], ".jsonl or .csv"),
        (["generate", *files(output="out.csv"), "--top-logprobs", "2"], "no place"),
        (["generate", *files(), "--template", "{{text}}"], "names no column"),
        (["generate", *files(), "--template", "{a}", "--column", "b"], "does not use --column"),
        (["score", "--input", "x.csv"], "--input needs --output"),
        (["score", "hi", "--chat"], "needs --prompt"),
        (["score", *files(), "--encoding", "hex"], "there is no encoding 'hex'"),
        (["score", "hi", "--encoding", "cp1250"], "is for --input and standard input"),
        (["serve", "--api-key", ""], "empty"),
        (["score", "two", "words"], "needs quotes (see outlines-mlx score --help)"),
        (["score", "caf\udce9"], "it is not UTF-8 text"),
        (["score", "hi", "--context-length", "1"], "--context-length: must be"),
        (["score", "hi", "--stride", "99999"], "--stride must be at most"),
        (["score", *files(), "--prompt-column", ""], "--prompt-column: it is empty"),
        (["choice", *files(), *CHOICES, "--label-column", ""], "--label-column: it is empty"),
    ],
)
def test_wrong_usage_is_one_line(cli, words, cause):
    assert cli(*words).refused(cause, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["score", ""], "the text is empty"),
        (["choice", "hi", "--choice", "a", "--choice", "a"], "duplicate choice 'a'"),
        (["choice", "hi", "--choices-file", "absent.txt"], "absent.txt: No such file"),
        (["generate", "hi", "--regex", "(a"], "regex"),
        (["generate", "hi", "--regex", "[a-z]{900}", "--max-tokens", 2], "raise --max-tokens"),
        (["generate", "the fox " * 40, "--context-length", 16], "error: the prompt"),
        (["generate", "hi", "--model", "."], "cannot load the model"),
    ],
)
def test_bad_input_is_one_line(cli, words, cause):
    assert cli(*words).refused(cause)


def test_a_base_model_gets_raw_rows_and_refuses_chat(cli, reviews):
    base = tiny.save_checkpoint("base", tiny.byte_tokenizer(chat_template=None))
    assert cli("choice", "hi", *CHOICES, "--chat", "--model", base).refused("no chat template")
    assert cli("choice", *files(), *CHOICES, "--model", base, "--json").json["failed"] == 0
