"""Every fast path gives what the plain one gives, on each kind of architecture."""

import dataclasses
import functools
import itertools
import math
from typing import Literal

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from outlines.types import Regex
from pydantic import BaseModel, Field
from pytest import approx

import outlines_mlx
from outlines_mlx.engine.protocol import ForwardRequest

CLOSE = {"abs": 2e-3}
PROMPTS = [
    "hello",
    "The quick brown fox jumps over the lazy dog, twice: 48213.",
    "Answer: 42 or 1999?",
]
PREAMBLE = "You sort the messages that customers send to a shop, and you answer in one word. " * 3
LABELS = ["red", "red wine", "red wine glass", "blue", "New York", "New York City", "日本語", "42"]


class Order(BaseModel):
    name: str = Field(max_length=6)
    kind: Literal["billing", "shipping", "bill"]
    paid: bool
    number: int = Field(ge=0, le=99999)


@functools.cache
def build(name):
    if name == "sentencepiece":
        return tiny.model(tokenizer=tiny.sentencepiece_tokenizer(), padding=64)
    if name != "quantised":
        return tiny.model(name)
    tokenizer = tiny.byte_tokenizer()
    network = tiny.network("llama", len(tokenizer), hidden_size=64, head_dim=16)
    nn.quantize(network, group_size=32, bits=4)
    return outlines_mlx.from_mlxlm(network, tokenizer)


@pytest.fixture(params=[*tiny.ARCHITECTURES, "quantised", "sentencepiece"])
def any_model(request):
    model = build(request.param)
    model.prefix_cache.clear()
    return model


def prompt_tokens(model, text):
    tokenizer = model.mlx_tokenizer
    return tiny.chat_tokens(model, text) if tokenizer.has_chat_template else tokenizer.encode(text)


def steps(completion):
    return [*completion.tokens, *filter(None, [completion.end])]


def assert_same(got, want):
    assert (got.text, got.finish_reason) == (want.text, want.finish_reason)
    for a, b in zip(steps(got), steps(want), strict=True):
        assert (a.id, a.text, a.offset, a.forced) == (b.id, b.text, b.offset, b.forced)
        assert (a.logprob, a.constrained_logprob) == approx(
            (b.logprob, b.constrained_logprob), **CLOSE
        )
        assert [x.logprob for x in a.alternatives] == approx(
            [x.logprob for x in b.alternatives], **CLOSE
        )


@pytest.mark.parametrize(
    ("name", "batching", "rewinding", "tree"),
    [
        ("llama", True, True, True),
        ("qwen3", True, True, True),
        ("phi3", True, True, True),
        ("quantised", True, True, True),
        ("gemma3_text", True, True, True),
        ("gpt2", True, True, False),
        ("mamba2", True, True, False),
        ("qwen3_5", True, True, False),
        ("lfm2", True, True, False),
        ("mamba", False, True, False),
        ("gemma2", False, True, True),
    ],
)
def test_the_self_check_finds_the_paths_that_work(name, batching, rewinding, tree):
    paths = build(name).fast_paths
    assert (paths.batching, paths.rewinding, paths.tree) == (batching, rewinding, tree)
    assert paths.skip_logits


@pytest.mark.parametrize("output_type", [None, Order])
def test_generated_equals_an_uncached_pass(any_model, output_type):
    result = any_model.complete(PROMPTS[1], output_type, max_tokens=70, temperature=1.0, seed=1)
    prompt = prompt_tokens(any_model, PROMPTS[1])
    table = tiny.reference_logprobs(any_model, prompt + [token.id for token in result.tokens])
    assert len(result.tokens) > 10
    for token, row in zip(steps(result), table[len(prompt) - 1 :], strict=False):
        assert token.logprob == approx(row[token.id], **CLOSE)
        assert (row > row[token.id] + 2e-3).sum() < token.rank <= (row > row[token.id] - 2e-3).sum()
        assert token.allowed_mass == approx(
            math.exp(token.logprob - token.constrained_logprob), rel=1e-3
        )


def test_generated_equals_rescored(any_model):
    result = any_model.complete(PROMPTS[0], Order, temperature=1.0, seed=2)
    again = any_model.score([token.id for token in result.tokens], prompt=PROMPTS[0])
    assert [t.logprob for t in again.tokens] == approx([t.logprob for t in result.tokens], **CLOSE)
    assert again.text == result.text


@pytest.mark.parametrize("output_type", [None, Order])
def test_batched_equals_single(any_model, output_type):
    options = {"max_tokens": 60, "temperature": 1.0, "seed": 3, "top_logprobs": 3}
    batch = any_model.complete_batch(PROMPTS, output_type, **options)
    for prompt, result in zip(PROMPTS, batch, strict=True):
        assert_same(result, any_model.complete(prompt, output_type, **options))


def test_streamed_equals_whole(any_model):
    stream = any_model.stream_tokens(PROMPTS[2], Order, top_logprobs=2)
    tokens = list(stream)
    assert tuple(tokens) == stream.completion.tokens
    assert_same(stream.completion, any_model.complete(PROMPTS[2], Order, top_logprobs=2))


@pytest.mark.parametrize("seed", range(3))
def test_fast_forwarded_equals_stepped(any_model, seed):
    options = {"top_logprobs": 3, "temperature": 1.0, "seed": seed}
    for options["rank_fields"] in (True, False):
        fast = any_model.complete(PROMPTS[1], Order, **options)
        stepped = any_model.complete(PROMPTS[1], Order, fast_forward=False, **options)
        assert_same(fast, stepped)
    forced = sum(token.forced for token in fast.tokens)
    assert forced > 8
    assert stepped.usage.forward_passes > len(fast.tokens)
    assert fast.usage.forward_passes <= len(fast.tokens) - forced + 4


def test_cached_equals_cold(any_model):
    prompts = [PREAMBLE + ending for ending in ("One.", "Another one.", "And a third.")]
    cold = []
    for prompt in prompts:
        any_model.prefix_cache.clear()
        cold.append(any_model.complete(prompt, max_tokens=6))
    any_model.prefix_cache.clear()
    warm = [any_model.complete(prompt, max_tokens=6) for prompt in prompts]
    any_model.prefix_cache.clear()
    batch = any_model.complete_batch(prompts, max_tokens=6)

    for results in (warm, batch):
        assert results[0].usage.cached_tokens == 0
        for got, want in zip(results, cold, strict=True):
            assert_same(got, want)
        for later in results[1:]:
            assert later.usage.cached_tokens > 0.6 * later.usage.prompt_tokens


def test_a_prefix_that_is_held_once_equals_an_uncached_pass(any_model, monkeypatch):
    engine = any_model._engine
    monkeypatch.setattr(engine, "limits", dataclasses.replace(engine.limits, apart_cost_in_slots=0))
    prompts = [list(range(30, 90)) + [100 + row] * (1 + row % 3) for row in range(10)]
    completions = any_model.complete_batch(prompts, max_tokens=20)
    ranking = any_model.rank_batch(prompts, LABELS[:5])[-1]
    for completion in (completions[-1], *(each.completion for each in ranking)):
        tokens = completion.tokens
        table = tiny.reference_logprobs(any_model, prompts[-1] + [token.id for token in tokens])
        expected = [row[t.id] for row, t in zip(table[60:], tokens, strict=False)]
        assert [token.logprob for token in tokens] == approx(expected, **CLOSE)


@pytest.mark.parametrize("end", [True, False])
def test_ranked_equals_an_uncached_pass_for_each(any_model, end):
    prompt = prompt_tokens(any_model, PROMPTS[1])
    ranking = any_model.rank(prompt, LABELS, end=end)
    assert sorted(each.text for each in ranking) == sorted(LABELS)
    for each in ranking:
        path = [token.id for token in each.completion.tokens]
        table = tiny.reference_logprobs(any_model, prompt + path)[len(prompt) - 1 :]
        expected = sum(row[token] for row, token in zip(table, path, strict=False))
        if end:
            expected += np.logaddexp.reduce(table[-1][list(any_model.end_token_ids)])
        assert each.logprob == approx(expected, **CLOSE)
        assert each.logprob == approx(
            any_model.score(each.text, prompt=prompt, end=end).logprob, **CLOSE
        )


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2"])
@given(
    choices=st.lists(st.text("zq", min_size=1, max_size=14), min_size=2, max_size=14, unique=True),
    k=st.sampled_from([None, 2]),
    end=st.booleans(),
)
@settings(max_examples=15)
def test_a_tree_that_grows_in_parts_equals_an_uncached_pass(name, choices, k, end):
    model = build(name)
    prompt = prompt_tokens(model, PROMPTS[0])
    with pytest.MonkeyPatch.context() as patch:
        in_threes = functools.partial(ForwardRequest, nodes_at_once=3)
        patch.setattr("outlines_mlx.policies.scorer.ForwardRequest", in_threes)
        patch.setattr("outlines_mlx.policies.search.ForwardRequest", in_threes)
        patch.setattr("outlines_mlx.policies.rank.NODES_KEPT", 5)
        ranking = model.rank(prompt, choices, k=k, end=end)
    for each in ranking:
        tokens = each.completion.tokens
        table = tiny.reference_logprobs(model, prompt + [token.id for token in tokens])
        expected = [row[t.id] for row, t in zip(table[len(prompt) - 1 :], tokens, strict=False)]
        assert [token.logprob for token in tokens] == approx(expected, **CLOSE)


@pytest.mark.parametrize("k", [None, 1])
def test_long_choices_take_passes_in_proportion_to_their_length(model, k):
    choices = ["z" * 200 + f"{index}" + "q" * 400 for index in range(3)]
    best = model.rank("?", choices, k=k).best
    assert best.logprob == approx(model.score(best.text, prompt="?", end=True).logprob, abs=0.02)
    assert len(best.completion.tokens) == 601 and best.completion.usage.forward_passes < 50


def test_ranked_in_a_batch_equals_ranked_alone(any_model):
    choices = [LABELS, LABELS[:2], LABELS[3:]]
    for prompt, own, got in zip(
        PROMPTS, choices, any_model.rank_batch(PROMPTS, choices), strict=True
    ):
        want = any_model.rank(prompt, own)
        assert [each.text for each in got] == [each.text for each in want]
        assert [each.score for each in got] == approx([each.score for each in want], **CLOSE)


@pytest.mark.parametrize(("by", "end"), [("sum", True), ("sum", False), ("token_mean", True)])
def test_pruned_equals_the_head_of_the_whole_ranking(any_model, by, end):
    words = ["red", "dog", "quick fox", "12", "Dana"]
    labels = [" ".join(each) for n in (1, 2, 3) for each in itertools.permutations(words, n)]
    whole = any_model.rank(PROMPTS[0], labels, by=by, end=end)
    best = any_model.rank(PROMPTS[0], labels, by=by, end=end, k=3)
    assert [each.text for each in best] == [each.text for each in whole[:3]]
    assert [each.score for each in best] == approx([each.score for each in whole[:3]], **CLOSE)
    assert best.exact and best.best.probability is None


def test_searched_equals_enumerated(any_model):
    strings = ["".join(each) for n in (1, 2, 3) for each in itertools.product("theor12", repeat=n)]
    prompt = prompt_tokens(any_model, PROMPTS[0])
    want = any_model.rank(prompt, strings, end=True)[:10]
    got = any_model.search(prompt, Regex("[theor12]{1,3}"), k=10)
    assert got.exact
    assert [each.text for each in got] == [each.text for each in want]
    assert [each.logprob for each in got] == approx([each.logprob for each in want], **CLOSE)


def test_a_search_after_one_token_equals_an_uncached_pass(any_model):
    for each in any_model.search([50], Regex("[a-c]{6}"), k=3, budget=100):
        tokens = each.completion.tokens
        table = tiny.reference_logprobs(any_model, [50, *(token.id for token in tokens)])
        expected = [row[token.id] for row, token in zip(table, tokens, strict=False)]
        assert [token.logprob for token in tokens] == approx(expected, **CLOSE)


def test_attention_that_is_scaled_by_position_ranks_right_across_a_step_of_the_scale():
    rope = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 128}
    model = tiny.model("ministral3", rope_parameters=rope | {"llama_4_scaling_beta": 0.1})
    prompt = list(range(30, 145))
    for each in model.rank(prompt, LABELS):
        assert each.logprob == approx(model.score(each.text, prompt=prompt).logprob, **CLOSE)


def test_half_precision_does_not_hide_wrong_positions_from_the_self_check():
    shape = {"hidden_dim": 64, "num_layers": 4, "num_kv_reuse_layers": 1, "num_heads": 4}
    network = tiny.network("afm7", num_kv_heads=2, **shape)
    network.set_dtype(mx.bfloat16)
    paths = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer()).fast_paths
    assert paths.tree and not paths.batching


def test_a_state_that_takes_in_padding_is_not_batched_however_little_the_logits_show():
    network = tiny.network("mamba")
    for layer in network.layers:
        layer.mixer.out_proj.weight *= 1e-6
    assert not outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer()).fast_paths.batching


def test_scored_in_a_batch_equals_an_uncached_pass(any_model):
    # The longest is fed in several passes, and outgrows the first buffers of the cache.
    texts = [PREAMBLE * 4, *PROMPTS[1:], PREAMBLE]
    for text, result in zip(texts, any_model.score_batch(texts), strict=True):
        tokens = any_model.mlx_tokenizer.encode(text)
        table = tiny.reference_logprobs(any_model, tokens)
        expected = [row[token] for row, token in zip(table, tokens[1:], strict=False)]
        assert [t.logprob for t in result.tokens if t.logprob is not None] == approx(
            expected, **CLOSE
        )
        assert result.text == text


def test_rows_that_leave_and_join_keep_their_results(any_model):
    prompts = [f"{'word ' * (index * 7 % 23)}{index}" for index in range(45)]
    pattern = Regex("[ab](a[ab]{3}|b and that is all|1[0-9]{6}|\\.)")
    batch = any_model.complete_batch(prompts, pattern, chat=False)
    assert len({len(each.tokens) for each in batch}) > 1
    for index in (0, 17, 33, 44):
        assert_same(batch[index], any_model.complete(prompts[index], pattern, chat=False))
