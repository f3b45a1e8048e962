"""After text that ends inside a token, an output starts with the token that the model expects."""

import math

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from outlines.types import Regex

WORD = Regex("[a-z]+")
END = {"*": {"<end>": 0.9}}


def results(model, prompt):
    yield model.complete(prompt)
    yield model.complete(prompt, WORD)
    yield model.complete(prompt, WORD, fast_forward=False, max_tokens=1, on_limit="close")
    yield model.search(prompt, WORD, k=1).best.completion


@pytest.mark.parametrize(
    ("prompt", "text"), [("Food: ", "soup"), ("Food: s", "oup"), ("Food: sou", "p")]
)
def test_the_first_token_reaches_back_into_the_prompt(prompt, text):
    model = tiny.toy({":": {" soup": 0.8, " ": 0.01}, " ": {"pie": 0.5}} | END)
    for result in results(model, prompt):
        assert [(token.text, token.bytes) for token in result.tokens] == [(text, b" soup")]
        assert result.tokens[0].logprob == pytest.approx(math.log(0.8), rel=1e-4)
        assert result.usage.prompt_tokens == len(prompt)
    assert "".join(model.stream(prompt)) == text
    assert model.rank(prompt, [text, "x"]).best.logprob == pytest.approx(math.log(0.8), rel=1e-4)


def test_a_prompt_that_the_model_would_spell_alike_costs_the_output_nothing():
    model = tiny.toy({":": {" soup": 0.01, " ": 0.8}, " ": {"pie": 0.5}} | END)
    for result in results(model, "Food: "):
        assert [(token.text, token.offset) for token in result.tokens] == [("pie", 0)]
        assert result.tokens[0].logprob == pytest.approx(math.log(0.5), rel=1e-4)


def test_ids_and_finished_sentences_are_left_as_they_are():
    model = tiny.toy({":": {" soup": 0.8}, " ": {"pie": 0.5}, "d": {".com": 0.9}} | END)
    assert model(model.render("Food: ", tokenize=True)) == "pie"
    assert model("Food.") == ""


def test_a_rejected_first_token_is_replaced():
    model = tiny.toy({":": {" 3": 0.8, " 4": 0.1}} | END)
    schema = {"type": "integer", "not": {"multipleOf": 3}}
    assert model.complete("Number: ", schema).value == 4


def test_forced_text_is_tokenised_with_the_prompt(sentencepiece_model):
    model = sentencepiece_model
    result = model.complete("Say: ", Regex("good world [0-9]"))
    scored = model.score(result.text, prompt="Say: ", end=True)
    assert [token.bytes for token in result.tokens][:2] == [b" good", b" world"]
    assert result.logprob == pytest.approx(scored.logprob, abs=1e-3)


@given(st.text("the quickbrown:é", min_size=2, max_size=12), st.integers(0, 3))
def test_healed_tokens_have_their_true_likelihood(model, prompt, seed):
    pattern = Regex("[a-z ]{1,6}")
    options = {"chat": False, "temperature": 1.0, "seed": seed}
    result = model.complete(prompt, pattern, **options)
    assert model.compile(pattern).accepts(result.text)
    assert result.text == model.complete(prompt, pattern, fast_forward=False, **options).text

    ids, spellings = [token.id for token in result.tokens], model._encoder.vocabulary.spellings
    context, whole = model.mlx_tokenizer.encode(prompt), (prompt + result.text).encode()
    while b"".join(spellings[token] for token in context + ids) != whole:
        context.pop()
    reference = tiny.reference_logprobs(model, context + ids)[len(context) - 1 :]
    wanted = [reference[place, token] for place, token in enumerate(ids)]
    assert [token.logprob for token in result.tokens] == pytest.approx(wanted, abs=1e-3)


def test_a_healed_search_finds_what_enumeration_finds(model):
    texts = [a + b for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrst"]
    found = model.search("the quick brown ", Regex("[a-t]{2}"), k=3, chat=False)
    ranked = model.rank("the quick brown ", texts, chat=False, end=True)
    assert found.exact and [each.text for each in found] == [each.text for each in ranked[:3]]
