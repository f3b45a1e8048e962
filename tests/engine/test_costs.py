"""Costs start as an estimate, follow the times of passes, and shape the passes."""

from types import SimpleNamespace

import mlx.nn as nn
import pytest
import tiny
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from outlines.types import Regex
from pytest import approx
from test_drafts import LETTERS, reciter
from test_equalities import assert_same

from outlines_mlx.engine import costs
from outlines_mlx.engine.costs import Estimate, PassCosts, Shape, Speeds, estimate_for
from outlines_mlx.engine.network import Network

CHEAP_WIDTH = Estimate(fixed=20, position=0.2, slot=0)


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.delenv("OUTLINES_MLX_TIME_PASSES")


def nine_over_one(module, context=0, reread=0):
    """With no cost of launching, as for a large network on a GPU."""
    size = sum(array.size for _, array in tiny.tree_flatten(module.parameters()))
    estimate = estimate_for(module, Speeds(0, 0, 4e11, 6e12, reread), size, 4 * size, 1)
    return estimate.seconds(Shape(1, 9, context)) / estimate.seconds(Shape(1, 1, context))


def test_experts_latent_attention_and_quantised_weights_make_wide_passes_dear():
    dense, experts = nn.Linear(64, 64), nn.Sequential(SwitchLinear(64, 64, 32))
    experts.top_k = 2
    latent = nn.Sequential(nn.Linear(256, 256), MultiLinear(16, 16, 4))
    assert nine_over_one(dense, context=100) < 2 and nine_over_one(experts) > 8
    assert nine_over_one(latent) < 2 and nine_over_one(latent, context=8000) > 4
    assert nine_over_one(dense, reread=0.3) < 2 < 3 < nine_over_one(dense.to_quantized(), 0, 0.3)


def test_times_replace_the_estimate_but_one_slow_pass_does_not(timed):
    measured = PassCosts(CHEAP_WIDTH)
    for width, seconds in [(1, 900), (1, 2), (1, 2), (8, 900), (8, 12), (256, 400), (256, 400)]:
        measured.record(Shape(1, width), seconds)
    assert [measured.seconds(1, width) for width in (1, 8)] == approx([2, 12])
    assert 2 < measured.seconds(1, 3) < 12
    assert measured.pass_cost == 1 and PassCosts(CHEAP_WIDTH).pass_cost == 100


def test_a_shape_that_was_slow_long_ago_gets_another_chance(timed):
    measured = PassCosts(CHEAP_WIDTH)
    for width in (8, 8, *[1] * 4096):
        measured.record(Shape(1, width), 20.2 if width == 1 else 900)
    assert measured.seconds(1, 8) == approx(21.6)


@pytest.mark.parametrize(("position", "is_drafted"), [(0.01, True), (2, False)])
def test_drafts_follow_what_the_device_turns_out_to_do(
    timed, monkeypatch, passes, position, is_drafted
):
    model = tiny.set_limits(reciter(), costs=PassCosts(CHEAP_WIDTH))
    clock, forward = SimpleNamespace(now=0.0), Network.forward

    def slowly(self, layout, *rest):
        clock.now += 1 + position * (layout.width - 1)
        return forward(self, layout, *rest)

    monkeypatch.setattr(Network, "forward", slowly)
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    for _ in range(8):
        passes.clear()
        assert model.complete(f"Repeat: {LETTERS}.", max_tokens=60).text == LETTERS
    assert any(each.width > 1 for each in passes[1:]) == is_drafted


def test_forced_tokens_go_singly_where_a_wide_pass_costs_more(passes):
    model, prompt = tiny.model(), list(range(10, 150))
    pattern = Regex("[ab]qzqzqz[cd]")
    passes.clear()
    cheap = model.complete(prompt, pattern)
    assert max(each.width for each in passes[1:]) == 7

    tiny.set_limits(model, costs=PassCosts(CHEAP_WIDTH._replace(latent_slot=5)))
    passes.clear()
    assert_same(model.complete(prompt, pattern), cheap)
    assert {each.width for each in passes[1:]} == {1}
