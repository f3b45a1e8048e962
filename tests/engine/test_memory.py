"""The budgets of the prefix cache and of attention, and the layers that a prefill leaves out."""

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx_lm.models import gemma4_text
from pytest import approx

from outlines_mlx.engine import device
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.scheduler import Scheduler


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(20, 420, count).tolist()


def cached_tokens(model, prompt):
    result = model.complete(prompt, max_tokens=1, top_logprobs=1)
    (best,) = (result.tokens[0] if result.tokens else result.end).alternatives[:1]
    assert best.logprob == approx(tiny.reference_logprobs(model, prompt)[-1].max(), abs=2e-3)
    return result.usage.cached_tokens


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_of_a_prompt_that_does_not_fit_the_prefix_cache_keeps_what_does(name):
    model = tiny.model(name)
    model.prefix_cache.max_bytes = model._engine.row_bytes(120)
    assert [cached_tokens(model, tokens(200) + [last] * 9) for last in (5, 6, 7)] == [0, 120, 120]
    assert model.prefix_cache.nbytes <= model.prefix_cache.max_bytes


def test_a_sliding_window_takes_no_more_of_the_prefix_cache_than_it_needs():
    model = tiny.model("gemma3_text", num_hidden_layers=4, sliding_window_pattern=4)
    model.prefix_cache.max_bytes = 500 * model._engine.profile.slot_bytes
    assert [cached_tokens(model, tokens(900) + [last] * 9) for last in (5, 6)] == [0, 900]


def test_rows_share_a_prefix_that_the_prefix_cache_has_no_room_for():
    model = tiny.set_limits(tiny.model(), apart_cost_in_slots=0)
    model.prefix_cache.max_bytes, scheduler = 0, Scheduler(model._engine)
    for row in range(12):
        tiny.add_job(scheduler, model, [*tokens(300), 20 + row], max_tokens=9)
    for _ in range(3):
        scheduler.step()
    late = tiny.add_job(scheduler, model, [*tokens(300), 5], max_tokens=1)
    while not late.done:
        scheduler.step()
    assert late.result.usage.cached_tokens == 300


def test_the_prefix_cache_follows_the_free_memory(monkeypatch):
    monkeypatch.setattr(device, "memory", lambda: 60 << 30)
    assert tiny.model().prefix_cache.max_bytes > 16 << 30
    monkeypatch.setattr(device, "memory", lambda: 1 << 20)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 0)
    model = tiny.model()
    for seed in range(6):
        model.complete(tokens(100, seed), max_tokens=1)
    before = model.prefix_cache.nbytes
    monkeypatch.setattr(mx, "get_active_memory", lambda: 1 << 20)
    model.complete([5], max_tokens=1)
    assert 0 < model.prefix_cache.nbytes < before / 2
    assert cached_tokens(model, tokens(100, 5)) == 99


def test_unfused_attention_narrows_its_passes_as_the_context_grows(monkeypatch):
    model, scores, forward = tiny.set_limits(tiny.model(), scores=20_000), [], Network.forward

    def recording(self, layout, *rest):
        scores.append(len(layout.rows) * layout.width * layout.end)
        return forward(self, layout, *rest)

    monkeypatch.setattr(Network, "forward", recording)
    cached_tokens(model, tokens(400))
    assert max(scores) <= 20_000 and len(scores) <= 7


def test_layers_without_a_cache_only_see_the_tokens_that_are_asked_about(monkeypatch):
    model = tiny.set_limits(tiny.model("gemma4_text", **tiny.SHARED_KV), pass_cost=16)
    prompts = [tokens(40 + row, row) for row in range(3)]
    want = [tiny.reference_logprobs(model, prompt)[-1].max() for prompt in prompts]
    positions, call = [0] * 4, gemma4_text.DecoderLayer.__call__

    def counting(self, x, *args, **kwargs):
        positions[self.layer_idx] += x.shape[0] * x.shape[1]
        return call(self, x, *args, **kwargs)

    monkeypatch.setattr(gemma4_text.DecoderLayer, "__call__", counting)
    results = model.complete_batch(prompts, max_tokens=1)
    assert [each.tokens[0].logprob for each in results] == approx(want, abs=2e-3)
    assert positions[0] > 120 and positions[2:] == [3, 3]
