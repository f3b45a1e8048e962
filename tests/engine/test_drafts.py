"""Drafts save passes where that pays, and change no token and no log-probability."""

import asyncio
import dataclasses
import functools
import itertools
import json
from typing import Literal

import pytest
import templates
import tiny
from pydantic import BaseModel, Field
from test_equalities import assert_same

import outlines_mlx
from outlines_mlx import LoadError
from outlines_mlx.engine.costs import Estimate, PassCosts

PROMPT = "The quick brown fox jumps over the lazy dog, twice: 48213."
LETTERS = "qwzxjkvpmQWZXJKVPM#$%&+<=>@^_|~ABEFGHIL"
SAMPLED = {"temperature": 0.8, "top_k": 30, "top_p": 0.95, "seed": 1, "frequency_penalty": 0.3}
WIDTH = len(tiny.byte_tokenizer())


class Note(BaseModel):
    text: str = Field(min_length=40, max_length=40)
    kind: Literal["billing", "shipping"]
    number: int = Field(ge=1000, le=9999)


def network(architecture="llama", width=WIDTH, **settings):
    return tiny.network(architecture, width, **settings)


def wrap(module, **settings):
    return outlines_mlx.from_mlxlm(module, tiny.byte_tokenizer(), **settings)


@functools.cache
def plain(architecture="llama"):
    return wrap(network(architecture), draft_tokens=0)


@functools.cache
def drafted(architecture="llama", noise=0.0):
    """By its twin, whose output layer is that much off."""
    twin = network(architecture)
    head, other = (
        getattr(each, "language_model", each).lm_head
        for each in (twin, network(architecture, seed=1))
    )
    head.weight += noise * other.weight
    return wrap(network(architecture), draft_model=twin, draft_tokens=5)


def with_costs(model, main, draft=None):
    tiny.set_limits(model, costs=PassCosts(main))
    if draft:
        engine = model._engine.draft_model.engine
        engine.limits = dataclasses.replace(engine.limits, costs=PassCosts(draft))
    return model


def reciter(**settings):
    """It writes `LETTERS` and ends, whatever it is asked."""
    chain = {a: {b: 0.9} for a, b in itertools.pairwise([*LETTERS, "<end>"])}
    return tiny.toy({"*": {LETTERS[0]: 0.9}} | chain, **settings)


def fed_by(model, passes, work):
    """The widths of the passes after the prompt's."""
    passes.clear()
    work(model)
    return [each.width for each in passes[1:]]


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("output_type", [None, Note])
def test_a_twin_is_always_right_under_the_same_mask_and_draws(output_type, options):
    options = {"max_tokens": 36 if output_type is None else 99, "top_logprobs": 2, **options}
    got, want = (each.complete(PROMPT, output_type, **options) for each in (drafted(), plain()))
    assert_same(got, want)
    assert got.usage.forward_passes <= want.usage.forward_passes / 5 + 2


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_a_drafter_that_is_often_wrong_changes_nothing_in_a_batch(architecture):
    prompts = ["hello", PROMPT, "Answer: 42 or 1999?"]
    got, want = (
        each.complete_batch(prompts, Note, **SAMPLED)
        for each in (drafted(architecture, 0.3), plain(architecture))
    )
    for own, other in zip(got, want, strict=True):
        assert_same(own, other)
        assert 0.2 < own.usage.forward_passes / other.usage.forward_passes < 0.8


def test_a_network_that_asks_for_the_class_of_its_layers_is_drafted_right():
    shape = tiny.ARCHITECTURES["qwen3_5"] | {"linear_conv_kernel_dim": 4}
    shape |= {"linear_allow_neg_eigval": False, "attention_bias": False}
    module = network("olmo_hybrid", layer_types=["linear_attention", "full_attention"], **shape)
    got = wrap(module, draft_model=module, draft_tokens=3).complete([5, 6, 7], max_tokens=9)
    assert_same(got, wrap(module, draft_tokens=0).complete([5, 6, 7], max_tokens=9))
    assert got.usage.forward_passes <= 4


def test_streams_and_concurrent_calls_are_drafted():
    async def both():
        return await asyncio.gather(*(drafted().acomplete(it, max_tokens=18) for it in "ab"))

    stream = drafted().stream_tokens("a", max_tokens=18)
    assert tuple(stream) == stream.completion.tokens
    for got, prompt in zip([*asyncio.run(both()), stream.completion], "aba", strict=True):
        assert_same(got, plain().complete(prompt, max_tokens=18))
        assert got.usage.forward_passes <= 6


@pytest.mark.parametrize("draft_width", [WIDTH, WIDTH + 64])
def test_the_output_layers_may_be_padded_differently(draft_width):
    def padded(width):
        module, narrow = network(width=width), network()
        module.model.layers = narrow.model.layers
        module.model.embed_tokens.weight[:WIDTH] = narrow.model.embed_tokens.weight
        module.lm_head.weight[:WIDTH] = narrow.lm_head.weight
        return module

    model = wrap(padded(WIDTH + 32), draft_model=padded(draft_width), draft_tokens=5)
    assert model.complete(PROMPT, max_tokens=18, **SAMPLED).usage.forward_passes == 3


def test_a_draft_model_that_fails_or_runs_out_of_context_is_left_behind():
    broken = network()
    model = wrap(network(), draft_model=broken, draft_tokens=3)
    broken.lm_head.weight *= float("nan")
    want = plain().complete([5, 6, 7], max_tokens=24)
    assert_same(model.complete([5, 6, 7], max_tokens=24), want)

    model = wrap(network(), draft_model=network(max_position_embeddings=14), draft_tokens=3)
    got = model.complete([5, 6, 7], max_tokens=24)
    assert_same(got, want)
    assert got.usage.forward_passes == 3 + 12


def test_drafts_follow_the_hits_down_to_none(passes):
    def main_and_draft_passes(seed):
        model = wrap(network(), draft_model=network(seed=seed))
        with_costs(model, Estimate(10, 0.5, 0), Estimate(1, 0.05, 0))
        passes.clear()
        own = model.complete(PROMPT, max_tokens=80, presence_penalty=2).usage.forward_passes
        return own, len(passes) - own

    assert main_and_draft_passes(seed=0)[0] <= 12
    own, guesses = main_and_draft_passes(seed=1)
    assert own >= 78 and 0 < guesses < 30


def test_a_draft_model_that_costs_as_much_as_it_saves_is_never_asked(passes):
    model = wrap(network(), draft_model=network())
    assert fed_by(model, passes, lambda it: it.complete(PROMPT, max_tokens=8)) == [1] * 7


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    model = wrap(network(), draft_model=network())
    with_costs(model, Estimate(10, 1, 0), Estimate(1, 0.5, 0))
    assert model.complete(list(range(10, 400)), max_tokens=8).usage.forward_passes == 8
    assert model.complete([5, 6, 7], max_tokens=8).usage.forward_passes < 5


def test_free_text_that_copies_is_drafted_where_wide_passes_are_cheap(passes):
    def recite(model):
        assert model.complete(f"Repeat: {LETTERS}.", max_tokens=60).text == LETTERS

    assert len(fed_by(with_costs(reciter(), Estimate(10, 0.1, 0)), passes, recite)) <= 12
    assert set(fed_by(with_costs(reciter(), Estimate(0.1, 10, 0)), passes, recite)) == {1}
    assert set(fed_by(reciter(draft_tokens=0), passes, recite)) == {1}


def test_free_text_that_is_new_keeps_running_ahead(passes):
    # The pass that follows the end token was launched before that token was known.
    widths = fed_by(reciter(), passes, lambda it: it.complete("Say something.", max_tokens=60))
    assert widths == [1] * (len(LETTERS) + 1)


def test_the_text_and_the_arguments_of_a_call_copy_from_the_prompt():
    call = json.dumps({"name": "note", "arguments": {"text": LETTERS}})
    replies = {f"I note {LETTERS}.\n<call>\n{call}\n</call>": 1}
    tools = [{"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}]
    got, want = (
        templates.actor(templates.CALLS["json"], replies, draft_tokens=count).complete(
            f"Note {LETTERS}.", tools=tools
        )
        for count in (None, 0)
    )
    assert_same(got, want)
    assert got.tool_calls[0].arguments == {"text": LETTERS}
    assert got.usage.forward_passes < want.usage.forward_passes - 1.3 * len(LETTERS)


def test_a_ranked_field_costs_no_pass_of_its_own():
    fields = {name: {"enum": ["red", "red wine", "blue"]} for name in "abc"}
    result = plain().complete(
        PROMPT, {"type": "object", "properties": fields, "required": [*"abc"]}
    )
    assert all(result.fields[f"/{name}"].alternatives for name in "abc")
    assert result.usage.forward_passes == 3 + 1  # The last one is for the end token.


def test_a_draft_model_is_loaded_by_its_folder(checkpoint):
    model = outlines_mlx.load(checkpoint, draft_model=checkpoint, draft_tokens=3)
    assert model.complete(PROMPT, max_tokens=12).usage.forward_passes == 3
    own = model._engine.draft_model.engine.prefix_cache
    assert own.nbytes > 0
    model.prefix_cache.clear()
    assert own.nbytes == 0
    model.prefix_cache.max_bytes = 0
    model.complete(PROMPT, max_tokens=2)
    assert own.nbytes == 0


def test_other_token_ids_are_refused(checkpoint, tmp_path):
    other = tiny.save_checkpoint(tmp_path, tiny.word_tokenizer(["red", "blue"]))
    with pytest.raises(LoadError, match="draft_model has other token ids: 0 is"):
        outlines_mlx.load(checkpoint, draft_model=other)
    with pytest.raises(LoadError, match=r"cannot load the draft model .* no such folder"):
        outlines_mlx.load(checkpoint, draft_model=tmp_path / "absent")
    for width in (300, 5000):
        with pytest.raises(LoadError, match=f"draft_model has {width:,} token ids"):
            wrap(network(), draft_model=network(width=width))


@pytest.mark.parametrize("count", [-1, 65, 2.0, True, "4"])
def test_a_length_that_is_no_small_count_is_refused(count):
    with pytest.raises(ValueError, match="draft_tokens must be an integer from 0 to 64"):
        wrap(network(), draft_tokens=count)
