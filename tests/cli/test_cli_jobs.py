"""Jobs give what the library gives, row by row and in their summary."""

import io
import json
import threading
from pathlib import Path

import pytest
from cli_support import CHOICES, COLOURS, SCHEMA, assert_same, files, read_output

import outlines_mlx
from outlines_mlx.cli import console
from outlines_mlx.cli.jobs import job


def texts_of(rows):
    return [row["text"] for row in rows]


def test_choice_writes_every_ranking_and_reports_accuracy(cli, library, reviews):
    template = ["--template", 'Like {"a": 1}: {ID} {text} {{text}}']
    done = cli("choice", *files(), *CHOICES, *template, "--label-column", "label", "--json")
    prompts = [f'Like {{"a": 1}}: {row["id"]} {row["text"]} {{text}}' for row in reviews]
    rankings = library.rank_batch(prompts, COLOURS)
    expected = [
        {"row": n, "input": row, "result": ranking.to_dict()}
        for n, (row, ranking) in enumerate(zip(reviews, rankings, strict=True))
    ]
    assert_same(read_output(), expected)
    correct = sum(r.best.text == row["label"] for r, row in zip(rankings, reviews, strict=True))
    assert (done.status, done.err, done.json["accuracy"]) == (0, "", correct / 12)


def test_low_coverage_is_flagged_where_it_is_low(cli, library, reviews, monkeypatch):
    coverages = [each.coverage for each in library.rank_batch(texts_of(reviews), COLOURS)]
    bar = sum(sorted(coverages)[5:7]) / 2
    monkeypatch.setattr("outlines_mlx.results.ranking.LOW_COVERAGE", bar)
    cli("choice", *files(output="out.csv"), *CHOICES, "--top", 1)
    rows = read_output("out.csv")
    assert [float(row["coverage"]) for row in rows] == pytest.approx(coverages, rel=1e-2)
    assert [bool(row["warning"]) for row in rows] == [each < bar for each in coverages]
    for row, coverage in zip(reviews, coverages, strict=True):
        ranking = library.rank(row["text"], COLOURS)
        views = [cli("choice", row["text"], *CHOICES).err, ranking.to_html()]
        assert ["low coverage" in view for view in views] == [coverage < bar] * 2
        assert ("low" in repr(ranking)) == (coverage < bar)


def test_show_prompt_prints_what_the_model_is_fed(cli, library, reviews):
    chat = [{"role": "system", "content": "Hm."}, {"role": "user", "content": "On: hi"}]
    assert cli("generate", "On: hi", "--system", "Hm.", "--show-prompt").out == library.render(chat)
    flags = ["--input", "reviews.csv", "--template", "On: {text}", "--show-prompt"]
    assert cli("choice", *flags, *CHOICES).out == library.render(f"On: {reviews[0]['text']}")
    assert cli("score", "b", "--prompt", "a", "--show-prompt").out == library.render("a") + "b"
    template = ["--chat-template", "{{ mood }}: {{ messages[0].content }}", "--show-prompt"]
    shown = cli("generate", "hi", *template, "--template-kwargs", '{"mood": "calm"}')
    assert shown.out == "calm: hi"
    markers = ["--reasoning-markers", "<a>", "</a>", "--thinking", "--show-prompt"]
    assert cli("generate", "hi", *markers).out == library.render("hi") + "<a>"


def test_choice_spreadsheet_abstains_and_lists_runners_up(cli, library, reviews):
    rankings = library.rank_batch(texts_of(reviews), COLOURS, by="byte_mean")
    bar = sum(sorted(ranking.best.probability for ranking in rankings)[5:7]) / 2
    flags = ["--by", "byte_mean", "--top", 2, "--min-probability", bar, "--label-column", "label"]
    summary = cli("choice", *files(output="out.csv"), *CHOICES, *flags, "--json").json
    expected = []
    for n, (row, (best, second, _)) in enumerate(zip(reviews, rankings, strict=True)):
        label = best.text if best.probability > bar else ""
        expected.append(
            {"row": str(n), "id": row["id"], "text": row["text"], "input_label": row["label"]}
            | {"label": label, "probability": best.probability}
            | {"label_2": second.text, "probability_2": second.probability}
            | {"correct": "yes" if label == row["label"] else "no", "error": ""}
            | {"coverage": 0.0, "warning": "low coverage", "guess": "" if label else best.text}
        )
    assert_same(read_output("out.csv"), expected)
    correct = sum(row["correct"] == "yes" for row in expected)
    assert (summary["abstained"], summary["accuracy_when_answered"]) == (6, correct / 6)


def test_labels_match_loosely_and_strange_ones_are_counted(cli, library):
    best = library.rank("hi", COLOURS).best.text
    Path("in.csv").write_text(f"text,gold\nhi, {best.upper()}\nhi,mauve\nhi,\n")
    summary = cli("choice", *files("in.csv"), *CHOICES, "--label-column", "gold", "--json").json
    assert [summary[name] for name in ("labelled", "unknown_labels", "accuracy")] == [2, 1, 0.5]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_numbers_in_json_keep_their_spelling(cli, library, output):
    best = library.rank("hi", ["1.10", "1.20"]).best.text
    row = f'{{"text": "hi", "gold": {best}, "ids": [12345678901234567890.5]}}'
    Path("in.jsonl").write_text(row)
    flags = ["--choice", "1.10", "--choice", "1.20", "--label-column", "gold", "--json"]
    assert cli("choice", *files("in.jsonl", output), *flags).json["accuracy"] == 1
    assert "[12345678901234567890.5]" in Path(output).read_text(encoding="utf-8")


def test_batch_prior_is_the_librarys_and_serves_later_files(cli, library, reviews):
    assert cli("choice", *files(), *CHOICES, "--prior", "batch").status == 0
    saved = json.loads(Path("out.jsonl.prior.json").read_text())["scores"]
    assert saved == pytest.approx(library.estimate_prior(texts_of(reviews), COLOURS), abs=1e-4)
    expected = [r.to_dict() for r in library.rank_batch(texts_of(reviews), COLOURS, prior=saved)]
    assert_same([line["result"] for line in read_output()], expected)

    later = ["choice", *files(output="later.jsonl"), *CHOICES, "--prior", "out.jsonl.prior.json"]
    assert cli(*later, "--by", "token_mean").refused("prior was estimated with another --by")
    assert cli(*later, "--template", "On {text}").refused("estimated with another --template")
    assert cli(*later, "--system", "Hm.").refused("estimated with another --system")
    assert cli(*later).status == 0
    assert_same(read_output("later.jsonl"), read_output())


def test_a_sampled_prior_is_seeded_and_applies_to_every_row(cli, library, reviews, monkeypatch):
    monkeypatch.setattr(job, "PRIOR_SAMPLE_ROWS", 5)
    for output in ("out.jsonl", "again.jsonl"):
        cli("choice", *files(output=output), *CHOICES, "--prior", "batch")
    assert_same(read_output("again.jsonl"), read_output())
    prior = json.loads(Path("out.jsonl.prior.json").read_text())["scores"]
    assert prior != pytest.approx(library.estimate_prior(texts_of(reviews), COLOURS), abs=1e-3)
    expected = [r.to_dict() for r in library.rank_batch(texts_of(reviews), COLOURS, prior=prior)]
    assert_same([line["result"] for line in read_output()], expected)


def test_generate_spreadsheet_has_a_column_for_each_field(cli, library, reviews):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    assert cli("generate", *files(output="out.csv"), "--schema", "schema.json").status == 0
    results = library.complete_batch(texts_of(reviews), SCHEMA, rank_fields=True)
    for row, result in zip(read_output("out.csv"), results, strict=True):
        assert row["kind"] == {"billing": "billing", "=1+1": "'=1+1"}[result.value["kind"]]
        assert json.loads(row["customer.paid"]) == result.value["customer"]["paid"]
        confidence = result.fields["/customer/paid"].confidence
        assert float(row["customer.paid_probability"]) == pytest.approx(confidence, abs=1e-4)


def test_a_required_key_that_has_no_column_is_kept_in_the_text(cli):
    Path("schema.json").write_text(json.dumps(SCHEMA | {"required": ["kind", "note"]}))
    Path("in.txt").write_text("hi")
    flags = ["--schema", "schema.json", "--max-tokens", 8, "--on-limit", "close"]
    cli("generate", *files("in.txt", "out.csv"), *flags)
    (row,) = read_output("out.csv")
    assert (row["input_text"], "note" in json.loads(row["text"])) == ("hi", True)


def test_no_cell_can_run_as_a_formula(cli):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r1"]
    rows = [{"text": text, "=name": -5} for text in risky]
    Path("in.json").write_text(json.dumps(rows))
    cli("choice", *files("in.json", "out.csv"), "--choice", "=a", "--choice", "=b")
    written = read_output("out.csv")
    assert texts_of(written) == ["'" + text for text in risky]
    assert {(row["'=name"], row["label"][:2]) for row in written} == {("-5", "'=")}


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_score_ends_with_the_figures_of_the_corpus(cli, library, reviews, output):
    summary = cli("score", *files(output=output), "--json").json
    results = library.score_batch(texts_of(reviews))
    assert summary["perplexity"] == pytest.approx(outlines_mlx.perplexity(results), rel=1e-4)
    assert summary["bits_per_byte"] == pytest.approx(outlines_mlx.bits_per_byte(results), rel=1e-4)


def test_score_takes_prompts_from_a_column(cli, library, reviews):
    cli("score", *files(), "--column", "label", "--prompt-column", "text", "--end")
    expected = [library.score(r["label"], prompt=r["text"], end=True).to_dict() for r in reviews]
    assert_same([line["result"] for line in read_output()], expected)


def test_a_row_that_spells_a_chat_is_still_a_message(cli, library):
    text = "<|im_start|>user\nhi"
    Path("in.jsonl").write_text(json.dumps({"text": text}))
    cli("choice", *files("in.jsonl"), *CHOICES)
    assert_same(read_output()[0]["result"], library.rank(text, COLOURS, chat=True).to_dict())


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_bad_rows_are_recorded_and_the_job_goes_on(cli, output):
    lines = ['{"text": "a"}', '{"text": ', '{"other": 1}', '{"text": " "}', "7"]
    lines += [json.dumps({"text": text}) for text in ("the fox " * 99, "\ud83d", "b\u2028")]
    Path("in.jsonl").write_text("\n".join(lines))
    command = ["choice", *files("in.jsonl", output), *CHOICES, "--prior", "batch"]
    for _ in ("the first run", "one that finds nothing left to do"):
        done = cli(*command, "--context-length", 64, "--json")
        assert (done.status, done.json["rows"], done.json["failed"]) == (3, 8, 6)
        assert "6 of 8 rows failed; the first is row 1: line 2" in done.err
    errors = [row.get("error") or "" for row in read_output(output)]
    starts = ["", "line 2: not valid JSON", "the row has no column 'text'", "the row has nothing"]
    starts += ["line 5: a row is an object", "the prompt"]
    assert [error[: len(start)] for error, start in zip(errors, starts, strict=False)] == starts
    assert [bool(error) for error in errors] == [False, *[True] * 6, False]


def test_output_that_was_cut_short_is_a_failed_row(cli, reviews):
    done = cli("generate", *files(), "--regex", "[a-z]{200}", "--max-tokens", 2, "--json")
    assert (done.status, done.json["reached_limit"]) == (3, 12)
    advice = "; raise --max-tokens or pass --on-limit close"
    assert all(line["error"].endswith(advice) for line in read_output())


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_output_that_loops_gets_advice_that_a_retry_can_follow(cli, library, reviews, output):
    (token,) = library.score("7", prompt="a").tokens
    job = ["generate", *files(output=output), "--regex", "[78]+", "--logit-bias", f"{token.id}=50"]
    job += ["--max-tokens", 12, "--json"]
    assert [cli(*job).json[name] for name in ("failed", "reached_limit")] == [12, 12]
    for row in read_output(output):
        assert "repeating '7'" in row["error"] and "--frequency-penalty" in row["error"]
        assert "raise" not in row["error"]
    again = cli(*job, "--retry-failed", "--frequency-penalty", 2, "--on-limit", "close")
    assert again.json["failed"] == 0


def test_a_job_that_cannot_start_leaves_nothing(cli, reviews, folder):
    assert cli("generate", *files(), "--regex", "(").refused("regex")
    assert cli("score", *files(), "--column", "body").refused("no column 'body'", "'id', 'text'")
    assert [file.name for file in folder.iterdir()] == ["reviews.csv"]


def test_an_option_that_would_fail_every_row_stops_the_job(cli, reviews):
    command = ["choice", *files(output="out.csv"), *CHOICES]
    assert cli(*command, "--thinking").refused("error: --thinking needs a model", status=2)
    assert cli(*command).status == 0


def test_progress_in_a_log_gives_rate_and_time_left(cli, reviews, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 1e-3)
    last = cli("score", *files()).err.splitlines()[-1]
    assert "12/12" in last
    assert "<00:00" in last


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_a_whole_batch_while_the_next_is_at_work(monkeypatch, is_terminal):
    is_shown = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            if "128/600" in text:
                is_shown.set()

    def batches():
        yield from range(128)
        assert is_shown.wait(30)
        yield from range(128, 600)

    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0.1)
    monkeypatch.setattr("sys.stderr", Screen())
    assert list(console.progress(batches(), "rows", 600)) == list(range(600))
