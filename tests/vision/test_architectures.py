"""Each family of vision models gives mlx-vlm's own numbers, and any other is checked or refused."""

import dataclasses
import functools
import importlib.resources
import json
import shutil

import mlx_vlm
import numpy as np
import pytest
import tiny
import tiny_vision
from mlx_lm.models import llama
from tiny_vision import assert_as_mlx_vlm, picture
from transformers import AutoTokenizer, dynamic_module_utils

import outlines_mlx
from outlines_mlx import LoadError, PromptError
from outlines_mlx.engine.protocol import Feature
from outlines_mlx.vision import network, patches

COLOURS = ["red", "green", "blue fox", "blue dog"]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": COLOURS}, "note": {"type": "string", "maxLength": 4}},
    "required": ["kind", "note"],
}
ASKED = "The quick brown fox. Which colour is it?"
# Two pictures of one size, one of another, two in one prompt, and a known one asked anew.
PROMPTS = [
    [picture(0), ASKED],
    [picture(1), ASKED],
    ["Look: ", picture(2, (16, 40)), ASKED],
    [picture(0), " or ", picture(2, (16, 40)), ASKED],
    [picture(0), "And now?"],
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda name: tiny_vision.save_checkpoint(tmp_path_factory.mktemp("vision"), name)
    )


@pytest.fixture(scope="module", params=tiny_vision.ARCHITECTURES)
def pair(request, folder_of):
    folder = folder_of(request.param)
    return outlines_mlx.load(folder, vision=True), mlx_vlm.load(str(folder))


def write(model, prompt):
    endless = dict.fromkeys(model.end_token_ids, -np.inf)
    return model.complete(prompt, max_tokens=4, logit_bias=endless)


def in_short_passes(model, monkeypatch):
    limits = dataclasses.replace(model._engine.limits, tokens=7, positions=32)
    monkeypatch.setattr(model._engine, "limits", limits)
    model.prefix_cache.clear()


def test_rows_share_passes(pair):
    assert pair[0].fast_paths.batching and pair[0].fast_paths.skip_logits


def test_an_uneven_batch_and_cached_calls_equal_mlx_vlm(pair):
    model, own = pair
    options = {"max_tokens": 40, "rank_fields": True}
    model.prefix_cache.clear()
    *batch, plain = model.complete_batch([*PROMPTS, "No picture."], SCHEMA, **options)
    assert len({each.logprob for each in batch}) == len(batch)
    assert_as_mlx_vlm(own, ["No picture."], plain)
    for prompt, batched in zip(PROMPTS, batch, strict=True):
        assert_as_mlx_vlm(own, prompt, batched)
    for prompt in PROMPTS[0], PROMPTS[4], PROMPTS[4]:
        assert_as_mlx_vlm(own, prompt, write(model, prompt))


def test_ranking_equals_mlx_vlm(pair):
    model, own = pair
    model.prefix_cache.clear()
    for prompt, ranking in zip(PROMPTS[2:], model.rank_batch(PROMPTS[2:], COLOURS), strict=True):
        for each in ranking:
            assert_as_mlx_vlm(own, prompt, each.completion)


def test_a_prompt_of_many_passes_equals_mlx_vlm(pair, monkeypatch):
    model, own = pair
    in_short_passes(model, monkeypatch)
    prompt = [ASKED * 2, *PROMPTS[3]]
    free = write(model, prompt)
    assert_as_mlx_vlm(own, prompt, free)
    assert_as_mlx_vlm(own, prompt, model.score([it.id for it in free.tokens], prompt=prompt))


def test_hidden_states_do_not_depend_on_where_passes_end(pair, monkeypatch):
    model, feature = pair[0], Feature(2, "mean")
    texts = [model.render(each, tokenize=True) for each in PROMPTS[2:4]]

    def states():
        return np.stack([it[feature] for it in tiny.hidden_states(model, texts, [feature])])

    want = states()
    in_short_passes(model, monkeypatch)
    assert states() == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "ignorant"),
    [
        ("gemma3", patches, "_spans", lambda _, places: [(0, 0)] * len(places)),
        ("gemma4:large", patches, "_spans", lambda _, places: [(0, 0)] * len(places)),
        (
            "qwen2_vl",
            network,
            "_position_deltas",
            lambda tokens, start, width: np.zeros((width, 3), int),
        ),
    ],
)
def test_a_model_that_treats_pictures_in_an_unknown_way_refuses_them(
    name, owner, attribute, ignorant, folder_of, monkeypatch
):
    monkeypatch.setattr(owner, attribute, ignorant)
    model = outlines_mlx.load(folder_of(name), vision=True)
    for _ in range(2):
        with pytest.raises(PromptError, match=r"pictures do not work .* off mlx-vlm's own"):
            model.complete(PROMPTS[0], max_tokens=1)
    assert model.complete("Text still works.", max_tokens=1).usage.prompt_tokens


def test_a_config_saved_by_transformers_5_gives_the_same_numbers(pair, tmp_path):
    model, own = pair
    folder = shutil.copytree(own[0].model_path, tmp_path / "again")
    tiny_vision.save_again(folder)
    again = outlines_mlx.load(folder, vision=True)
    want = model.score("red fox", prompt=PROMPTS[0]).logprob
    assert again.score("red fox", prompt=PROMPTS[0]).logprob == pytest.approx(want, abs=1e-3)


def test_mistral_reads_pictures_beside_a_tekken_file(tmp_path):
    folder = tiny_vision.save_checkpoint(tmp_path, "mistral3")
    own = mlx_vlm.load(str(folder))
    tekken = importlib.resources.files("mistral_common") / "data" / "tekken_240911.json"
    shutil.copy(tekken, folder / "tekken.json")
    model = outlines_mlx.load(folder, vision=True)
    assert_as_mlx_vlm(own, PROMPTS[0], write(model, PROMPTS[0]))


def test_idefics3_has_the_rope_scaling_of_its_llama(tmp_path):
    folder = tiny_vision.save_checkpoint(tmp_path, "idefics3")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
    text["rope_scaling"] = scaling | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    tiny_vision.update(folder / "config.json", {"text_config": text})
    model = outlines_mlx.load(folder, vision=True)

    plain = llama.Model(llama.ModelArgs.from_dict(text))
    weights = model.model.language_model.parameters()
    plain.update({"lm_head": weights.pop("lm_head"), "model": weights})
    tokens = list(range(30, 70))
    want = outlines_mlx.from_mlxlm(plain, model.mlx_tokenizer).score(tokens).logprob
    assert model.score(tokens).logprob == pytest.approx(want, abs=1e-3)


def test_code_in_a_checkpoint_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    folder, trace = tiny_vision.save_checkpoint(tmp_path, "qwen2_vl"), tmp_path / "ran"
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(trace)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    settings = {"auto_map": {"AutoTokenizer": [None, "own.Own"]}, "tokenizer_class": "Own"}
    tiny_vision.update(folder / "tokenizer_config.json", settings)

    def trusting(path, *args, **kwargs):  # As those of GOT and InternVL.
        AutoTokenizer.from_pretrained(path, trust_remote_code=True)
        return load_processor(path, *args, **kwargs)

    load_processor = mlx_vlm.utils.load_processor
    monkeypatch.setattr(mlx_vlm.utils, "load_processor", trusting)
    with pytest.raises(LoadError, match="pass trust_remote_code=True"):
        outlines_mlx.load(folder, vision=True)
    assert not trace.exists()
    outlines_mlx.load(folder, vision=True, trust_remote_code=True)
    assert trace.exists()
