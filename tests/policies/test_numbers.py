"""The two distributions of a step, sampling, and scoring."""

import math
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tuner.utils import linear_to_lora_layers
from outlines.types import Regex
from pytest import approx

import outlines_mlx
from outlines_mlx import ContextLengthError, NumericalError, PromptError
from outlines_mlx.engine.numerics import top_tokens

CYCLE = {"a": {"b": 0.9}, "b": {"c": 0.9}, "c": {"a": 0.9}}
ODDS = {"*": {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}}


def two_logits(first, second, dtype=mx.float32):
    """A model that knows only "a" and "b"."""
    tokenizer = tiny.word_tokenizer([])
    logits = np.full((len(tokenizer), len(tokenizer)), -np.inf, np.float32)
    logits[:, tokenizer.encode("ab")] = first, second
    network = tiny.Bigram(logits)
    network.set_dtype(dtype)
    return outlines_mlx.from_mlxlm(network, tokenizer)


def test_a_step_reports_both_distributions():
    result = tiny.toy(ODDS).complete("?", Regex("[bc]"), top_logprobs=10)
    (token,) = result.tokens
    assert (token.text, token.rank, token.forced) == ("b", 2, False)
    assert (math.exp(token.logprob), token.probability, token.allowed_mass) == approx(
        (0.3, 0.6, 0.5), rel=1e-4
    )
    assert [each.text for each in token.alternatives] == ["b", "c"]
    assert math.exp(token.alternatives[1].constrained_logprob) == approx(0.4, rel=1e-4)


def test_forced_tokens_have_true_logprobs():
    result = tiny.toy(CYCLE).complete("a", Regex("bca"), top_logprobs=3)
    assert [(t.forced, t.constrained_logprob) for t in result.tokens] == [(True, 0.0)] * 3
    assert [t.logprob for t in result.tokens] == approx([math.log(0.9)] * 3, rel=1e-4)
    assert [each.text for each in result.tokens[0].alternatives] == ["b"]
    assert result.usage.forward_passes == 1


def test_generating_and_scoring_agree_and_the_first_token_has_no_logprob():
    model = tiny.toy(CYCLE)
    scored = model.score("abc")
    assert [t.logprob for t in scored.tokens] == [None, *[approx(math.log(0.9), rel=1e-4)] * 2]
    generated = model.complete("a", max_tokens=2)
    assert [t.logprob for t in generated.tokens] == approx([t.logprob for t in scored.tokens[1:]])
    assert scored.perplexity == approx(1 / 0.9, rel=1e-4)
    assert math.isnan(model.score("a").perplexity)


def test_the_stopping_step_keeps_its_alternatives():
    result = tiny.toy({"*": {"<end>": 0.8, "a": 0.1, "b": 0.05}}).complete(
        "?", max_tokens=1, top_logprobs=3
    )
    assert (result.text, result.tokens, result.finish_reason) == ("", (), "stop")
    assert result.logprob == result.end.logprob == approx(math.log(0.8), rel=1e-4)
    assert [each.text for each in result.end.alternatives] == ["<end>", "a", "b"]


def test_logprobs_come_before_temperature_and_truncation():
    (token,) = two_logits(2, 0).complete("?", max_tokens=1, temperature=0.5, top_k=1).tokens
    assert (token.logprob, token.constrained_logprob) == approx((-0.1269, -0.1269), abs=1e-4)


def test_half_precision_logits_are_normalised_in_float32():
    (token,) = two_logits(20, 16, mx.bfloat16).complete("?", max_tokens=1).tokens
    assert token.logprob == approx(-0.01815, abs=1e-4)


@pytest.mark.parametrize("variant", ["bfloat16", "float16", "4-bit", "lora"])
def test_every_precision_gives_a_finite_normalised_distribution(variant):
    network = tiny.network(hidden_size=64, head_dim=16)
    if variant == "lora":
        linear_to_lora_layers(network, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
        for _, module in network.named_modules():
            if "lora_b" in module:
                module.lora_b = mx.random.normal(module.lora_b.shape) * 0.1
    else:
        network.set_dtype(mx.float16 if variant == "float16" else mx.bfloat16)
    if variant == "4-bit":
        nn.quantize(network, group_size=32, bits=4)
    model = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer())
    assert model.fast_paths.batching and model.fast_paths.tree
    for result in model.complete_batch(
        ["hello", "a longer prompt"], max_tokens=3, top_logprobs=420
    ):
        for token in result.tokens:
            assert math.isfinite(token.logprob)
            assert sum(math.exp(each.logprob) for each in token.alternatives) == approx(1, abs=1e-4)


def test_padding_ids_are_never_generated_or_listed():
    model = tiny.toy(ODDS, padding=28)
    result = model.complete("?", max_tokens=20, temperature=1.0, seed=0, top_logprobs=300)
    size = len(model.mlx_tokenizer)
    assert all(each.id < size for token in result.tokens for each in (token, *token.alternatives))
    assert result.tokens[0].allowed_mass < 0.01 and result.tokens[0].rank > 28


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1.0}, {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}),
        ({"temperature": 0.5}, {"a": 16 / 30, "b": 9 / 30, "c": 4 / 30, "d": 1 / 30}),
        ({"top_k": 2}, {"a": 4 / 7, "b": 3 / 7}),
        ({"top_p": 0.75}, {"a": 4 / 9, "b": 3 / 9, "c": 2 / 9}),
        ({"top_k": 3, "top_p": 0.75}, {"a": 4 / 7, "b": 3 / 7}),
        ({"min_p": 0.6}, {"a": 4 / 7, "b": 3 / 7}),
        ({"top_p": 1e-300}, {"a": 1}),
        ({"temperature": 0, "top_p": 0.9}, {"a": 1}),
    ],
)
def test_sampling_follows_the_distribution_that_the_options_describe(options, shares):
    counts = Counter(tiny.toy(ODDS)("?", max_tokens=600, seed=0, **options))
    assert {text: count / 600 for text, count in counts.items()} == approx(shares, abs=0.06)


def test_equal_seeds_agree_and_the_rest_vary():
    model = tiny.toy({"*": dict.fromkeys("abcdefgh", 0.125)})
    texts = [
        model("?", max_tokens=16, temperature=1.0, seed=seed) for seed in (1, 2, 1, None, None)
    ]
    assert texts[0] == texts[2] and len(set(texts)) == 4


def test_logit_bias_steers_but_never_lifts_the_mask():
    model = tiny.toy(ODDS)
    a, c = model.mlx_tokenizer.encode("ac")
    (token,) = model.complete("?", Regex("[bc]"), logit_bias={a: 1e9, c: 5.0}).tokens
    assert (token.text, token.probability) == ("c", approx(0.4, rel=1e-4))
    assert model("?", max_tokens=1, logit_bias={a: -math.inf}) == "b"


def test_mlx_lm_samplers_and_processors_steer_the_pick():
    model = tiny.toy(ODDS)
    penalty = make_logits_processors(repetition_penalty=50.0)
    assert model("?", Regex("[a-d]{4}"), logits_processors=penalty) == "abcd"
    sampler = make_sampler(temp=1.0, top_k=2)
    assert set(model("?", Regex("[b-d]{40}"), sampler=sampler)) == {"b", "c"}
    assert model("?", ["c", "d"], sampler=make_sampler(temp=1.0, top_k=1)) == "c"
    with pytest.raises(ValueError, match="not legal"):
        model("?", Regex("[a-d]"), sampler=lambda logprobs: mx.array([0]))


@given(st.integers(1, 6000), st.integers(1, 20), st.integers(0, 99))
def test_partial_selection_equals_sorting(width, count, seed):
    logits = np.random.default_rng(seed).normal(size=(2, width)).astype(np.float32)
    count = min(count, width)
    expected = np.argsort(-logits, axis=-1, kind="stable")[:, :count]
    assert top_tokens(mx.array(logits), count).tolist() == expected.tolist()


def test_nan_logits_fail_their_row_and_leave_the_model_usable():
    model = tiny.toy(ODDS)
    model.model.table[model.mlx_tokenizer.encode("!")[0]] = mx.nan
    good, bad = model.complete_batch(["?", "!"], max_tokens=2, return_errors=True)
    assert good.text == "aa" and isinstance(bad, NumericalError) and "NaN" in str(bad)
    for call in (lambda: model.rank("!", ["a", "b"]), lambda: model.score("a!a")):
        with pytest.raises(NumericalError):
            call()
    assert model("?", max_tokens=1) == "a"


def test_a_constraint_that_the_model_rules_out_is_an_error():
    with pytest.raises(NumericalError, match="zero"):
        two_logits(1, 0).complete("?", Regex("[xy]+"))


def test_scoring_gives_any_token_its_logprob_and_rank():
    tokens = tiny.toy(ODDS).score("?dz", top_logprobs=1).tokens
    assert (tokens[1].logprob, tokens[1].rank) == (approx(math.log(0.1), rel=1e-4), 4)
    assert tokens[2].logprob < -20 and [each.text for each in tokens[2].alternatives] == ["a"]


def test_scoring_twice_returns_every_entry_again(model):
    tokens = list(range(40, 80))
    model.complete(tokens, max_tokens=1)
    first, second = model.score(tokens), model.score(tokens)
    assert len(first.tokens) == len(second.tokens) == 40
    assert [t.logprob for t in second.tokens[1:]] == approx(
        [t.logprob for t in first.tokens[1:]], abs=1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba2"])
@pytest.mark.parametrize("stride", [None, 3, 15, 16])
def test_a_long_text_is_scored_once_in_overlapping_windows(architecture, stride):
    model = tiny.model(architecture, context_length=16)
    tokens = list(range(10, 60))
    expected, begin = {}, 0
    while len(expected) < len(tokens) - 1:
        window = tokens[begin : begin + 16]
        for at, row in enumerate(tiny.reference_logprobs(model, window)[:-1], begin + 1):
            expected.setdefault(at, row[tokens[at]])
        begin += min(stride or 8, 15)
    scored = model.score(tokens, stride=stride).tokens
    assert [t.logprob for t in scored[1:]] == approx(list(expected.values()), abs=2e-3)


def test_every_window_starts_with_the_bos():
    model = tiny.model(tokenizer=tiny.sentencepiece_tokenizer(), context_length=8)
    text = "one two three four five six seven eight nine ten"
    tokens = model.mlx_tokenizer.encode(text)
    row = tiny.reference_logprobs(model, [tokens[0], *tokens[5:-1]])[-1]
    assert model.score(text).tokens[-1].logprob == approx(row[tokens[-1]], abs=2e-3)


def test_corpus_figures_weigh_every_token_the_same():
    results = tiny.toy(ODDS).score_batch(["?aaa", "?d", "?"])
    logprob = 3 * math.log(0.4) + math.log(0.1)
    assert outlines_mlx.perplexity(results) == approx(math.exp(-logprob / 4), rel=1e-4)
    assert outlines_mlx.bits_per_byte(iter(results)) == approx(-logprob / math.log(2) / 4, rel=1e-4)
    with pytest.raises(ValueError, match="at least one"):
        outlines_mlx.perplexity([])


def test_what_cannot_be_scored_is_refused():
    model = tiny.toy(ODDS, context_length=8)
    for text, message in [("", "empty"), ([10**6], "not a token id"), (["a", "b"], "only text")]:
        with pytest.raises(PromptError, match=message):
            model.score(text)
    with pytest.raises(ContextLengthError):
        model.score("a", prompt="a" * 9)
    with pytest.raises(ValueError, match="stride"):
        model.score("a" * 20, stride=9)
    with pytest.raises(ValueError, match="differ in number"):
        model.score_batch(["a", "b"], prompts=["?"])
