"""Real weights. The reference figures come from transformers on PyTorch, in float32."""

import json
from pathlib import Path

import hub
import pytest
from pytest import approx

REFERENCE = json.loads(
    (Path(__file__).parent / "fixtures" / "reference_logprobs.json").read_text(encoding="utf-8")
)["models"]

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize("name", REFERENCE)
def test_logprobs_match_pytorch(name):
    model = hub.load(name, dtype="float32")
    assert model.fast_paths.batching
    for case in REFERENCE[name]["score"]:
        tokens = model.score(case["text"]).tokens
        assert [token.id for token in tokens] == case["ids"]
        assert tokens[0].logprob is None
        assert [token.logprob for token in tokens[1:]] == approx(case["logprobs"][1:], abs=2e-3)
    for case in REFERENCE[name]["rank"]:
        options = {"chat": case["chat"], "end": case["end"]}
        ranking = model.rank(case["prompt"], list(case["logprobs"]), **options)
        assert {each.text: each.logprob for each in ranking} == approx(case["logprobs"], abs=2e-3)
