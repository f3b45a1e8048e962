"""What a batch costs in passes, operations and copies, and that no schedule changes a number."""

import io
import itertools
import os
import random
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny
from outlines.types import Regex
from pytest import approx

from outlines_mlx import OutOfMemoryError
from outlines_mlx.engine import budget, holding, runner, sampler
from outlines_mlx.engine.kv.caches import SlotCache, arrays_in
from outlines_mlx.engine.kv.manager import CacheManager
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.rows import Row
from outlines_mlx.engine.scheduler import Scheduler
from outlines_mlx.policies.rank import rank
from outlines_mlx.tokens.vocabulary import shared_length


def random_prompts(count, length):
    return np.random.default_rng(0).integers(20, 420, (count, length)).tolist()


def endless(model):
    return {"logit_bias": dict.fromkeys(model.end_token_ids, -np.inf)}


def assert_exact(model, prompt, completion):
    tokens = completion.tokens
    table = tiny.reference_logprobs(model, prompt + [token.id for token in tokens])
    expected = [row[token.id] for row, token in zip(table[len(prompt) - 1 :], tokens, strict=False)]
    assert [token.logprob for token in tokens] == approx(expected, abs=2e-3)


@pytest.fixture
def copied(monkeypatch):
    """How many rows each copy of a cache takes."""
    sizes, gather = [], SlotCache.gather

    def recording(self, picks, *rest):
        sizes.append(sum(pick.cache is not None for pick in picks))
        return gather(self, picks, *rest)

    monkeypatch.setattr(SlotCache, "gather", recording)
    return sizes


def test_a_batch_is_prefilled_together_and_decodes_together(model, passes):
    model.complete_batch(random_prompts(128, 32), max_tokens=32, **endless(model))
    assert passes == [(128, 32, 128)] + [(128, 1, 128)] * 31


def test_many_choices_take_few_passes(model, passes):
    model.rank_batch([f"Is review {index * 7919} good?" for index in range(256)], ["yes", "no"])
    assert len(passes) <= 12


def test_max_batch_size_overrides_the_default(passes):
    model = tiny.model()
    default = model.max_batch_size
    for size in (3, 200):
        model.max_batch_size = size
        passes.clear()
        model.complete_batch(random_prompts(250, 2), max_tokens=2, **endless(model))
        assert max(each.rows for each in passes) == size
    model.max_batch_size = None
    assert model.max_batch_size == default
    for bad in (0, 1.5, True):
        with pytest.raises(ValueError, match="max_batch_size must be"):
            model.max_batch_size = bad


def test_operations_do_not_grow_with_the_rows(model, monkeypatch):
    counts, launch = [], mx.async_eval

    def counting(*arrays):
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays_in(list(arrays)))
        counts.append(graph.getvalue().count("shape=rectangle"))
        launch(*arrays)

    monkeypatch.setattr(mx, "async_eval", counting)
    totals = []
    for rows in (16, 128):
        counts.clear()
        prompts = [each[: 3 + index % 4] for index, each in enumerate(random_prompts(rows, 6))]
        options = {"temperature": 0.7, "top_p": 0.9, "top_k": 9, "top_logprobs": 3}
        model.complete_batch(prompts, Regex("[zqx][zq][zx]"), logit_bias={7: 1.0}, **options)
        totals.append(sum(counts))
    assert 200 < totals[1] <= totals[0] + 10


def test_rows_of_one_pass_keep_their_own_seeds_and_settings(model):
    settings = [
        {},
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.5, "seed": 2, "top_k": 3},
        {"top_p": 0.5, "seed": 1, "top_logprobs": 4},
        {"min_p": 0.2, "seed": 3, "logit_bias": {70: 3.0}},
        {"sampler": lambda logprobs: mx.argsort(-logprobs)[:, 1]},
        {"logits_processors": [lambda history, logits: -logits]},
    ]
    scheduler = Scheduler(model._engine)
    jobs = [tiny.add_job(scheduler, model, "hello", max_tokens=12, **each) for each in settings]
    while len(scheduler):
        scheduler.step()
    alone = [model.complete("hello", max_tokens=12, **each).text for each in settings]
    assert [job.result.text for job in jobs] == alone and len(set(alone)) == len(settings)


def test_masks_are_filled_on_several_threads(model, monkeypatch):
    pattern, prompts = Regex("[a-z]{5}"), random_prompts(8, 3)
    expected = model.batch(prompts, pattern)
    threads, call_each = set(), sampler._call_each
    monkeypatch.setattr(sampler, "_TOKENS_PER_THREAD", 1)
    monkeypatch.setattr(sampler, "_MASK_THREADS", 4)
    monkeypatch.setattr(
        sampler, "_call_each", lambda share: threads.add(threading.get_ident()) or call_each(share)
    )
    assert model.batch(prompts, pattern) == expected and len(threads) > 1


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "mamba"])
def test_the_next_pass_is_launched_before_the_last_is_collected(name, monkeypatch):
    model, events = tiny.model(name), []
    for part in ("launch", "collect"):
        plain = getattr(runner, part)
        monkeypatch.setattr(runner, part, lambda *a, p=part, f=plain: events.append(p[0]) or f(*a))
    assert_exact(model, [5, 6], model.complete([5, 6], max_tokens=5, **endless(model)))
    assert "".join(events) == "llclclclcc"


def test_a_step_does_not_compare_the_context_again(model, monkeypatch):
    compared = []
    monkeypatch.setattr(
        "outlines_mlx.engine.rows.shared_length",
        lambda held, wanted: compared.append(len(wanted)) or shared_length(held, wanted),
    )
    model.complete(random_prompts(1, 900)[0], max_tokens=9, **endless(model))
    assert compared == [900] + [1] * 8


def test_rows_leave_and_join_without_a_copy_of_the_others(copied):
    model = tiny.set_limits(tiny.model(), pass_cost=4)
    model.prefix_cache.max_bytes, model.max_batch_size = 0, 16
    scheduler, prompts = Scheduler(model._engine), random_prompts(20, 6)
    lengths = [3, 4, 5, 6] + [20] * 12 + [9] * 4
    copied.clear()
    jobs = [
        tiny.add_job(scheduler, model, prompt, max_tokens=length, **endless(model))
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    while len(scheduler):
        scheduler.step()
    assert 0 < max(copied) <= 4
    for prompt, job in zip(prompts, jobs, strict=True):
        assert_exact(model, prompt, job.result)


def test_a_row_that_joins_a_prefill_starts_from_an_empty_state():
    model = tiny.set_limits(tiny.model("lfm2"), pass_cost=400)
    caches = CacheManager(model._engine.profile.empty_cache)
    old, gone, new = rows = [Row() for _ in range(3)]
    for row in rows:
        row.plan(ForwardRequest([5, 6, 7], [LogitsQuery(3)]), None)
    engine = model._engine
    runner.launch(engine, engine.limits, caches, {old: 1, gone: 1}, None)
    caches.free(gone)
    launched = runner.launch(engine, engine.limits, caches, {old: 2, new: 3}, None)
    assert np.array(launched.logits[1]) == approx(np.array(launched.logits[0]), abs=1e-4)


def test_a_batch_copies_no_prompt_into_the_prefix_cache(copied):
    model = tiny.model()
    copied.clear()
    model.complete_batch(random_prompts(20, 40), max_tokens=1)
    model.complete(random_prompts(21, 700)[-1], max_tokens=3)
    assert not any(copied) and model.prefix_cache.nbytes > 0


def test_a_long_row_does_not_make_short_ones_attend_to_its_length(monkeypatch):
    model, slots, forward = tiny.model(max_position_embeddings=8192), [], Network.forward
    monkeypatch.setattr(
        Network,
        "forward",
        lambda self, layout, *rest: (
            slots.append(len(layout.rows) * layout.end) or forward(self, layout, *rest)
        ),
    )
    prompts = [[7] * 3000, *random_prompts(31, 9)]
    results = model.complete_batch(prompts, max_tokens=6, **endless(model))
    assert max(slots) < 3100
    assert_exact(model, prompts[1], results[1])


def test_passes_come_in_few_shapes_where_a_backend_plans_for_each(monkeypatch):
    model, shapes, forward = tiny.model(), [], Network.forward
    tiny.set_limits(model, pass_cost=400, padding=400, slot_step=256)
    monkeypatch.setattr(
        Network,
        "forward",
        lambda self, layout, *rest: (
            shapes.append((len(layout.rows), layout.width, layout.end))
            or forward(self, layout, *rest)
        ),
    )
    prompts = [each[: 5 + index % 9] for index, each in enumerate(random_prompts(27, 14))]
    model.complete_batch(prompts, Regex("[a-z]{40,60}[01]"), temperature=1.0, seed=0)
    assert len(shapes) > 25 and len(set(shapes)) <= 9


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "mamba2"])
@pytest.mark.parametrize("pass_cost", [4, 400])
def test_a_hybrid_ranks_by_branching_its_state(name, pass_cost, passes):
    model = tiny.set_limits(tiny.model(name), pass_cost=pass_cost)
    labels = ["zq" * 4 + "".join(each) for each in itertools.product(["zzzz", "qqqq"], repeat=3)]
    (prompt,) = random_prompts(1, 150)
    model.prefix_cache.max_bytes = 0
    passes.clear()
    ranking = model.rank(prompt, labels)
    longest = max(len(each.completion.tokens) for each in ranking)
    positions = sum(each.rows * each.width for each in passes)
    nodes = 8 + 2 * 4 + 4 * 4 + 8 * 4
    assert len(passes) <= 6 < longest
    assert positions <= len(prompt) + (1.2 * nodes if pass_cost == 4 else len(labels) * longest)
    for each in ranking:
        assert_exact(model, prompt, each.completion)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "qwen3_5", "lfm2", "gemma2"])
@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_gives_the_numbers_of_a_plain_pass(name, seed, monkeypatch):
    """Jobs come and go at random, on devices of every kind and with little memory."""
    rng, model = random.Random(seed), tiny.model(name)
    cost = rng.choice([2, 30, 400])
    tiny.set_limits(
        model,
        pass_cost=cost,
        pass_cost_in_slots=rng.choice([50, 1e5]),
        padding=cost * (seed % 2),
        tokens=rng.choice([16, 64]),
        positions=64,
        queries=rng.choice([5, 200]),
        apart_cost_in_slots=0,
    )
    monkeypatch.setattr(holding, "_FEW_ROWS", seed % 3)
    model.max_batch_size = rng.choice([3, 8, 16])
    model.batch_bytes = model._engine.row_bytes(rng.choice([300, 100_000]))
    scheduler, jobs = Scheduler(model._engine), []
    scheduler.is_batch = seed > 1
    stems = random_prompts(2, 45)
    while len(jobs) < 20 or len(scheduler):
        for _ in range(rng.choice([0, 0, 1, 6]) if len(jobs) < 20 else 0):
            prompt = rng.choice(stems)[: rng.choice([0, 12, 45])]
            prompt += [rng.randrange(20, 420) for _ in range(rng.randint(1, 12))]
            if (kind := rng.randrange(4)) == 0:
                choices = ["red", "red fox", "red fox jumps", "blue"]
                job = tiny.add_job(scheduler, model, prompt, choices, rank)
            else:
                pattern = Regex("[ab]{2}( and then some|!)[0-9]{1,3}") if kind == 1 else None
                job = tiny.add_job(scheduler, model, prompt, pattern, max_tokens=rng.randint(1, 40))
            jobs.append((prompt, job))
        if jobs and rng.random() < 0.05:
            scheduler.cancel(rng.choice(jobs)[1])
        scheduler.step()
    assert [job.error for _, job in jobs if job.error] == []
    for prompt, result in ((prompt, job.result) for prompt, job in jobs if job.result):
        ranked = [each.completion for each in getattr(result, "candidates", ())]
        for completion in ranked or [result]:
            assert_exact(model, prompt, completion)


def test_rows_that_outgrow_the_memory_budget_wait_and_finish(passes):
    model, prompts = tiny.model(), random_prompts(4, 4)
    model.batch_bytes = model._engine.row_bytes(1100)
    passes.clear()
    results = model.complete_batch(prompts, max_tokens=300, **endless(model))
    assert [passes[0].rows, passes[-1].rows] == [4, 1]
    assert_exact(model, prompts[-1], results[-1])


@pytest.mark.parametrize("is_misjudged", [False, True])
def test_jobs_whose_trees_grow_and_shrink_do_not_evict_each_other(
    passes, monkeypatch, is_misjudged
):
    if is_misjudged:  # As when new rows turn out to be padded to longer ones.
        monkeypatch.setattr(budget, "admits", lambda *_: True)

    def policy(prompt):
        for step in range(12):
            size = 200 + 40 * (step % 2)
            query = LogitsQuery(len(prompt) + 2, (5, 6 + step), top=1)
            yield ForwardRequest(prompt, [query], reserve=size, keep=size)

    model = tiny.model()
    model.batch_bytes, model.prefix_cache.max_bytes = model._engine.row_bytes(4 * 300), 0
    scheduler = Scheduler(model._engine)
    jobs = [scheduler.add(lambda _, first=5 + n: policy([first] * 100)) for n in range(8)]
    passes.clear()
    for _ in range(200):
        scheduler.step()
    assert all(job.done and not job.error for job in jobs)
    prefills = sum(it.rows for it in passes if it.width > 50)
    assert prefills <= (2 if is_misjudged else 1) * len(jobs)


@pytest.mark.fails_passes
def test_running_out_of_memory_shrinks_the_batch_and_a_row_too_large_fails_alone(monkeypatch):
    model, forward = tiny.model(), Network.forward
    prompts = random_prompts(24, 20)
    expected = model.batch(prompts, max_tokens=8)

    def short_of_memory(self, layout, *rest):
        if len(layout.rows) * layout.end > 200 or len(layout.rows) * layout.width > 50:
            raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")
        return forward(self, layout, *rest)

    monkeypatch.setattr(Network, "forward", short_of_memory)
    rows = [*prompts[:9], [7] * 300, [8] * 150, *prompts[9:]]
    results = model.complete_batch(rows, max_tokens=8, return_errors=True)
    error, long = results.pop(9), results.pop(9)
    assert isinstance(error, OutOfMemoryError) and "300 tokens does not fit" in str(error)
    assert [each.text for each in results] == expected
    assert_exact(model, [8] * 150, long)


@pytest.mark.fails_passes
def test_a_row_on_which_the_network_raises_fails_alone(monkeypatch):
    model, forward = tiny.model(), Network.forward

    def choking(self, layout, *rest):
        if any(13 in feed.tokens for feed in layout.rows):
            raise ValueError("unlucky")
        return forward(self, layout, *rest)

    monkeypatch.setattr(Network, "forward", choking)
    results = model.score_batch([[5, 6], [13, 6], [7, 6], [8, 6]], return_errors=True)
    assert [isinstance(each, ValueError) for each in results] == [False, True, False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_a_thread_for_each_call_leaves_no_thread_behind(model):
    def call_in_threads(count):
        for _ in range(count):
            thread = threading.Thread(target=model, args=("hi",), kwargs={"max_tokens": 2})
            thread.start()
            thread.join()
        return len(os.listdir("/proc/self/task"))

    before = call_in_threads(1)
    assert call_in_threads(20) <= before + 2


def test_an_owner_of_many_long_prompts_takes_turns_with_another():
    model = tiny.set_limits(tiny.model(), tokens=16, positions=16)
    scheduler = Scheduler(model._engine)

    def add(prompt, owner):
        job = tiny.add_job(scheduler, model, prompt, max_tokens=3)
        job.owner = owner
        return job

    for first in range(8):
        add(list(range(10 + first, 170 + first)), "bulk")
    small, steps = add([11, 12], "small"), 0
    while not small.done:
        scheduler.step()
        steps += 1
    assert steps <= 10
