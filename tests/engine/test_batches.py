"""Batches, lazy iteration, the prefix cache and speculation, as callers see them."""

import io
import itertools

import outlines
import pyarrow
import pytest
import tiny
from outlines.types import Regex

from outlines_mlx import ContextLengthError, PromptError, batches
from outlines_mlx.engine.engine import Engine
from outlines_mlx.engine.scheduler import Scheduler
from outlines_mlx.policies.rank import rank

PREAMBLE = "You sort the messages that customers send to a shop. " * 4


def test_rows_with_different_constraints_share_passes(model, passes):
    jobs = [
        ("a much longer prompt than the others", None),
        ("hi", Regex(r"\d{3}")),
        ("is it?", bool),
    ]
    alone = [model.complete(prompt, kind, max_tokens=9) for prompt, kind in jobs]
    passes.clear()
    scheduler = Scheduler(model._engine)
    started = [tiny.add_job(scheduler, model, p, t, max_tokens=9) for p, t in jobs]
    while len(scheduler):
        scheduler.step()
    assert [job.result.text for job in started] == [each.text for each in alone]
    assert len(passes) < sum(each.usage.forward_passes for each in alone)


def test_a_failed_row_is_named_and_the_others_are_kept():
    model = tiny.model(context_length=30)
    prompts = ["a", "b" * 99, "c", ""]
    with pytest.raises(ContextLengthError, match="row 1: ") as caught:
        model.complete_batch(prompts, max_tokens=2)
    assert caught.value.index == 1 and caught.value.results[2].text == model("c", max_tokens=2)
    kinds = [
        type(each).__name__ for each in model.rank_batch(prompts, ["x", "y"], return_errors=True)
    ]
    assert kinds == ["Ranking", "ContextLengthError", "Ranking", "PromptError"]
    ranking, error = model.rank_batch(["a", "b"], [["x"], []], return_errors=True)
    assert ranking.best.text == "x" and "row 1" in str(error)
    lazy = model.iter_score(["ab", "", "cd"])
    assert next(lazy).text == "ab"
    with pytest.raises(PromptError, match="row 1"):
        next(lazy)
    with pytest.raises(PromptError, match="list of rows"):
        model.complete_batch("a single prompt")


def test_lazy_calls_read_an_endless_input_a_little_at_a_time(model):
    for call in (
        lambda rows: model.iter_complete(rows, max_tokens=1),
        lambda rows: model.iter_rank(rows, ["a", "b"]),
        lambda rows: model.iter_rank(rows, itertools.repeat(["a", "b"])),
        model.iter_score,
    ):
        counter = itertools.count()
        assert len(list(itertools.islice(call(f"row {n}" for n in counter), 40))) == 40
        assert next(counter) < 300


def test_rows_before_a_broken_input_are_not_lost(model):
    def rows():
        yield from ("ab", "cd")
        raise OSError("the disk is gone")

    results = model.iter_score(rows())
    assert [next(results).text, next(results).text] == ["ab", "cd"]
    with pytest.raises(OSError, match="disk"):
        next(results)


def test_a_column_is_a_batch_and_a_table_is_not(model):
    table = pyarrow.table({"text": ["Is it?", "Or not?"]})
    with pytest.raises(PromptError, match="one column of a table"):
        model.rank_batch(table, ["a", "b"])
    column = table["text"].to_numpy()
    generator = outlines.generate.choice(model, ["a", "b"])
    assert generator(column) == [each.best.value for each in model.rank_batch(column, ["a", "b"])]


def test_the_batch_follows_the_memory_budget(passes):
    model = tiny.model()
    prompts = [f"{index} go" for index in range(12)]
    wide = model.batch(prompts, max_tokens=4, chat=False)
    assert max(rows for rows, _, _ in passes) == 12
    passes.clear()
    model.batch_bytes = 3 * Engine.row_bytes(model._engine, 10)
    assert model.batch(prompts, max_tokens=4, chat=False) == wide
    assert 1 < max(rows for rows, _, _ in passes) <= 4


@pytest.mark.parametrize("k", [None, 1])
def test_trees_count_towards_the_memory_budget(passes, k):
    model = tiny.model()
    model.batch_bytes = Engine.row_bytes(model._engine, 800)
    passes.clear()
    model.rank_batch([[5, 6, 7 + n] for n in range(16)], [f"{n:03}" for n in range(200)], k=k)
    assert 1 < max(rows for rows, _, _ in passes) <= 800 // 128


def test_a_large_ranking_does_not_hold_up_a_generation(model):
    scheduler = Scheduler(model._engine)
    choices = [f"{n:04}" for n in range(4000)]
    ranking = tiny.add_job(scheduler, model, [5, 6], choices, rank, end=True)
    text = tiny.add_job(scheduler, model, [7, 8], Regex("[zq]{4}"))
    while not text.done:
        scheduler.step()
    assert len(text.result.text) == 4 and not ranking.done


def test_a_search_does_not_feed_a_long_path_again_at_every_step(model, passes):
    best = model.search([5, 6], Regex("([#~]@{9}){70}"), k=1, budget=100).best
    assert sum(rows * width for rows, width, _ in passes) < 4 * len(best.completion.tokens)


def test_padding_is_weighed_against_the_cost_of_a_pass(passes):
    model = tiny.model()
    texts = [
        [7 + index] * length for index, length in enumerate([400, 5, 9, 60, 33, 150, 7, 21] * 2)
    ]
    tiny.set_limits(model, pass_cost=16)
    passes.clear()
    model.score_batch(texts)
    assert sum(rows * width for rows, width, _ in passes) < 1.2 * sum(map(len, texts))
    tiny.set_limits(model, pass_cost=10_000, positions=8192)
    passes.clear()
    model.score_batch(texts)
    assert len(passes) == 1


def test_a_long_prompt_is_fed_in_parts_without_logits(model, passes):
    model.prefix_cache.clear()
    model.complete([9] * 1200, max_tokens=1)
    assert [wanted for _, _, wanted in passes] == [0, 0, 1]


def test_a_batch_computes_a_shared_prefix_once(model, passes):
    model.prefix_cache.clear()
    results = model.rank_batch([PREAMBLE + str(index) for index in range(8)], ["a", "b"])
    assert sum(rows * width for rows, width, _ in passes) < 2.5 * results[0].usage.prompt_tokens


def test_short_questions_after_a_long_prefix_keep_one_copy_of_it():
    model, prefix = tiny.model(), list(range(10, 410))
    model.complete(prefix + [5] * 12, max_tokens=1)
    one_copy = model.prefix_cache.nbytes
    for token in (6, 7, 8):
        assert model.complete(prefix + [token] * 12, max_tokens=1).usage.cached_tokens == 400
    assert model.prefix_cache.nbytes == one_copy
    for turn in (24, 36):  # A chat that goes on is followed, however short its turns.
        assert model.complete(prefix + [5] * turn, max_tokens=1).usage.cached_tokens == 387 + turn


def test_the_prefix_cache_can_be_sized_and_cleared():
    model = tiny.model()

    def cached(text):
        return model.complete(text, max_tokens=1, chat=False).usage.cached_tokens

    assert cached(PREAMBLE + "a") == 0 < cached(PREAMBLE + "b")
    model.prefix_cache.clear()
    assert model.prefix_cache.nbytes == 0 == cached(PREAMBLE + "c")
    model.prefix_cache.max_bytes = int(2.5 * model.prefix_cache.nbytes)
    for index in range(4):
        cached(f"{index}{PREAMBLE}")
        assert 0 < model.prefix_cache.nbytes <= model.prefix_cache.max_bytes
    assert cached(f"3{PREAMBLE}") > 0 == cached(f"0{PREAMBLE}")
    model.prefix_cache.max_bytes = 0
    assert cached(PREAMBLE) == cached(PREAMBLE) == model.prefix_cache.nbytes == 0
    assert len(model.batch([PREAMBLE] * 3, max_tokens=1)) == 3


def test_text_copied_from_the_prompt_is_checked_many_tokens_at_a_time():
    letters = "qwertyuiop"
    model = tiny.toy(
        {"*": {"q": 0.9}} | {a: {b: 0.9} for a, b in itertools.pairwise(letters + '"')}
    )
    schema = {"type": "string"}
    copied = model.complete(f"The word is {letters}.", schema, top_logprobs=2)
    unseen = model.complete("The word is lost.", schema, top_logprobs=2)
    assert copied.value == unseen.value == letters
    assert [t.logprob for t in copied.tokens] == pytest.approx([t.logprob for t in unseen.tokens])
    assert copied.usage.forward_passes <= unseen.usage.forward_passes / 2


def test_a_wrong_draft_cannot_fail_the_output():
    model = tiny.toy({"*": {"q": 0.9}, "q": {"a": 0.9}, "a": {"<end>": 0.9}})
    model.model.table[model.mlx_tokenizer.encode("w")[0]] = float("nan")
    assert model("qwerty?", Regex("[a-z]+")) == "qa"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(model, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(batches, "_SECONDS_BEFORE_BAR", 0)
    model.score_batch(["ab", "cd"])
    assert ("/2" in screen.getvalue()) == is_terminal


def test_a_short_row_is_not_kept_waiting_by_longer_ones_behind_it():
    model = tiny.set_limits(tiny.model(), pass_cost=16)
    model.max_batch_size, taken = 8, []

    def prompts():
        for row in range(200):
            taken.append(row)
            yield [5 + row] * (60 if row else 3)

    next(model.iter_rank(prompts(), ["yes", "no"]))
    assert len(taken) <= 2 * model.max_batch_size
