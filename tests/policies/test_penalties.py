"""Penalties steer the draw, and leave the reported likelihoods as the model gave them."""

import mlx.core as mx
import numpy as np
import pytest
import tiny
from outlines.types import Regex

PENALTIES = [
    {"repetition_penalty": 1.7},
    {"frequency_penalty": 0.8},
    {"presence_penalty": 2.0},
    {"repetition_penalty": 0.6, "frequency_penalty": -0.3, "presence_penalty": 0.5},
]


def reference(model, prompt, length, repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    output = []
    while len(output) < length:
        logits = np.array(model.model(mx.array([prompt + output]))[0, -1])
        for token in set(output):
            logits[token] *= repetition_penalty ** (-1 if logits[token] > 0 else 1)
            logits[token] -= frequency_penalty * output.count(token) + presence_penalty
        if (token := int(logits.argmax())) in model.end_token_ids:
            break
        output.append(token)
    return output


@pytest.mark.parametrize("penalties", PENALTIES)
def test_each_row_of_a_batch_is_penalised_for_its_own_output(model, penalties):
    prompts = [[9, 40, 9], [50] * 7, [77, 200]]
    results = model.complete_batch(prompts, max_tokens=40, **penalties)
    written = [[token.id for token in each.tokens] for each in results]
    assert written == [reference(model, prompt, 40, **penalties) for prompt in prompts]
    assert written != [reference(model, prompt, 40) for prompt in prompts]
    scored = model.score(written[0], prompt=prompts[0])
    assert sum(t.logprob for t in results[0].tokens) == pytest.approx(scored.logprob, abs=1e-3)


def test_a_penalty_ends_a_loop_also_where_it_is_speculated():
    model = tiny.toy({"*": {"ha": 0.6, "<end>": 0.1}})
    for fast_forward in (True, False):
        options = {"frequency_penalty": 0.2, "fast_forward": fast_forward}
        # log(6) / 0.2 is just under 9.
        assert model.complete("ha" * 30 + "?", Regex("[a-z]+"), **options).text == "ha" * 9


def test_a_penalty_that_could_do_nothing_is_refused(model):
    with pytest.raises(ValueError, match="presence_penalty works token by token"):
        model.complete("?", ["a", "b"], presence_penalty=1)
    with pytest.raises(ValueError, match="above 0"):
        model.complete("?", repetition_penalty=0)
