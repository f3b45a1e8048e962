import asyncio
import json

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from sklearn.linear_model import LogisticRegression

import outlines_mlx
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import Feature
from outlines_mlx.fitting import heads
from outlines_mlx.fitting.encoder import EMBEDDING, Encoder
from outlines_mlx.fitting.familiarity import Familiarity
from outlines_mlx.fitting.reading import Reader
from outlines_mlx.questions import Choice

bert = pytest.importorskip("mlx_vlm.models.bert")

COLOURS = ["red", "green", "blue"]
CONFIG = {"model_type": "bert", "vocab_size": 420, "hidden_size": 24, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}


def save_encoder(folder, seed=0):
    mx.random.seed(seed)
    network = bert.Model(bert.ModelConfig.from_dict(CONFIG))
    tokenizer = tiny.byte_tokenizer()
    tokenizer.model_max_length = 16
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(network.parameters())))
    return network, tokenizer


def test_padding_changes_nothing_and_the_end_of_a_long_text_is_read(tmp_path):
    network, tokenizer = save_encoder(tmp_path)
    network.eval()
    texts = ["red", "the quick brown fox", "fox " * 40 + "red", "fox " * 40 + "blue"]
    found = Encoder(tmp_path).embed(texts)
    for text, vector in zip(texts[:2], found, strict=False):
        alone = network(mx.array([tokenizer.encode(text)])).text_embeds[0]
        assert vector == pytest.approx(np.array(alone), abs=1e-5)
    assert np.abs(found[2] - found[3]).max() > 1e-3
    with pytest.raises(outlines_mlx.LoadError, match="as a sentence encoder"):
        Encoder(tmp_path / "model.safetensors")


def test_a_decider_for_which_the_encoder_is_enough_runs_no_layer(model, tmp_path, monkeypatch):
    save_encoder(tmp_path)
    truths, read = COLOURS * 40, Reader.read
    texts = [f"{colour} " * 4 + str(number) for number, colour in enumerate(truths)]

    def with_useless_layers(*args, **kwargs):
        rng, states = np.random.default_rng(0), read(*args, **kwargs)
        return {it: rng.normal(size=v.shape) if it.layer else v for it, v in states.items()}

    monkeypatch.setattr(Reader, "read", with_useless_layers)
    questions = {"it": Choice("Colour?", COLOURS)}
    model.fit(texts, questions, truths, max_error=0.2, encoder=tmp_path).save(tmp_path / "it.json")
    decider = model.load_decider(tmp_path / "it.json")
    monkeypatch.setattr(Network, "forward", lambda *_: pytest.fail("the language model ran"))
    failed, *decisions = decider.decide_batch(["", *texts[:60]], return_errors=True)
    assert "a head on the encoder" in repr(decider) and isinstance(failed, outlines_mlx.PromptError)
    assert [each["it"].value for each in decisions] == truths[:60]
    alone = asyncio.run(decider.adecide(texts[1]))["it"]
    assert alone.probabilities == pytest.approx(decisions[1]["it"].probabilities, abs=1e-4)
    assert decider.decide("the lazy dog jumps").reason == "unfamiliar"

    save_encoder(tmp_path, seed=1)
    with pytest.raises(outlines_mlx.LoadError, match="has changed"):
        model.load_decider(tmp_path / "it.json")


@pytest.mark.parametrize(("of_encoder", "expected"), [(0, []), (1, [EMBEDDING])])
def test_the_encoder_is_read_only_where_it_adds_to_the_hidden_states(of_encoder, expected):
    rng, hidden = np.random.default_rng(0), Feature(1, "mean")
    states = {hidden: rng.normal(size=(200, 6)), EMBEDDING: rng.normal(size=(200, 30)) / 5}
    right = states[hidden][:, :1] + of_encoder * 5 * states[EMBEDDING][:, :1] > 0
    head, _ = heads.train(states, right.astype(int), classes=2, hints=0)
    assert head.features == (hidden, *expected)
    assert np.mean(head.scores(states).argmax(axis=-1) == right) > 0.9


def test_classes_that_a_ridge_masks_get_a_multinomial_head():
    rng, right = np.random.default_rng(0), np.arange(120) % 6
    vectors = np.c_[right / 3 - 1, np.zeros((120, 3))] + rng.normal(0, 0.05, (120, 4))
    head, held_out = heads.train({EMBEDDING: vectors}, right[:, None], classes=6, hints=6)
    expected = LogisticRegression(C=100, max_iter=1000).fit(vectors, right).predict_proba(vectors)
    found = np.exp(head.scores({EMBEDDING: vectors})[:, 0])
    assert found / found.sum(axis=1, keepdims=True) == pytest.approx(expected, abs=0.02)
    assert np.mean(held_out[:, 0].argmax(axis=1) == right[6:]) > 0.95


def test_a_stranger_that_only_the_encoder_sees_is_unfamiliar():
    rng, features = np.random.default_rng(0), (Feature(1, "mean"), EMBEDDING)
    states = {
        it: rng.normal(size=(260, width)) for it, width in zip(features, (16, 12), strict=True)
    }
    fitted = Familiarity.fitted(features, {it: own[:200] for it, own in states.items()})
    states[EMBEDDING][230:] += 3
    known = Familiarity.from_dict(fitted.to_dict()).knows(states)
    assert known[200:230].mean() > 0.85 and not known[230:].any()
