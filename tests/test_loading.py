"""Checkpoints as people have them, and the causes when they cannot be loaded."""

import importlib.resources
import json
import shutil

import httpx
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from mlx.utils import tree_flatten

import outlines_mlx
from outlines_mlx import LoadError, loading
from outlines_mlx.engine import engine


def test_a_mistral_folder_loads_by_its_tokenizer_json(tmp_path):
    tiny.save_checkpoint(tmp_path, architecture="llama", model_type="mistral")
    tekken = importlib.resources.files("mistral_common") / "data" / "tekken_240718.json"
    shutil.copy(tekken, tmp_path / "tekken.json")
    assert outlines_mlx.load(tmp_path).render("hi").startswith("<|im_start|>user")


def test_a_template_written_in_python_is_read(tmp_path):
    tiny.save_checkpoint(tmp_path, tiny.byte_tokenizer(None, ["<think>", "</think>"]))
    path = tmp_path / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"chat_template_type": "deepseek_v32"}
    path.write_text(json.dumps(config))
    model = outlines_mlx.load(tmp_path)
    assert model.render("hi").endswith("hi<｜Assistant｜></think>")
    assert model.render("hi", thinking=True).endswith("hi<｜Assistant｜><think>")


def test_gguf_files_are_named_as_the_cause(tmp_path, monkeypatch):
    (tmp_path / "model.Q4_K_M.gguf").touch()
    with pytest.raises(LoadError, match="GGUF"):
        outlines_mlx.load(tmp_path)
    # Of a repository, the download leaves an empty folder.
    (empty := tmp_path / "snapshot").mkdir()
    monkeypatch.setattr(loading.mlx_lm.utils, "snapshot_download", lambda *_, **__: empty)
    monkeypatch.setattr(loading, "list_repo_files", lambda *_, **__: ["README.md", "a.gguf"])
    with pytest.raises(LoadError, match="GGUF.*mlx-community"):  # noqa: RUF043
        outlines_mlx.load("somebody/model-GGUF")


@pytest.mark.parametrize(
    ("kind", "advice"), [(RepositoryNotFoundError, "spelling"), (GatedRepoError, "gated")]
)
def test_a_refusal_of_the_hub_says_what_to_do(monkeypatch, kind, advice):
    def refuse(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://hub.invalid"))
        raise kind("Invalid username or password.", response=response)

    monkeypatch.setattr(loading.mlx_lm.utils, "snapshot_download", refuse)
    with pytest.raises(LoadError, match=f"{advice}.*hf auth login"):
        outlines_mlx.load("somebody/modle")


def test_a_dtype_leaves_the_weights_that_the_network_protects(tmp_path):
    tiny.save_checkpoint(tmp_path, architecture="qwen3_5")
    weights = tree_flatten(outlines_mlx.load(tmp_path, dtype="bfloat16").model.parameters())
    kept = {name.rpartition(".")[2] for name, weight in weights if weight.dtype == mx.float32}
    assert kept == {"A_log"}


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "GemmaTokenizer", "TokenizersBackend"])
def test_a_folder_without_a_vocabulary_is_refused(tmp_path, kind):
    tiny.save_checkpoint(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    config = {"tokenizer_class": kind, "eos_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"tokenizer\.json"):
        outlines_mlx.load(tmp_path)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_was_saved_with_a_processor_makes_a_chat(tmp_path, name):
    tiny.save_checkpoint(tmp_path, tiny.byte_tokenizer(None))
    (tmp_path / name).write_text(json.dumps({"chat_template": tiny.CHATML}))
    for model in (outlines_mlx.load(tmp_path), outlines_mlx.from_mlxlm(*mlx_lm.load(tmp_path))):
        assert model.render("hi") == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def test_a_damaged_list_of_end_tokens_is_not_passed_over(tmp_path):
    tiny.save_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 7')
    with pytest.raises(LoadError, match=r"generation_config\.json is not valid JSON"):
        outlines_mlx.load(tmp_path)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (63,), (64,), (7, 33), (3, 50, 11)])
def test_the_fingerprint_samples_the_elements_that_stored_ones_did(shape):
    array = mx.random.normal(shape, key=mx.random.key(0))
    stored = np.array(array).reshape(-1)[:: 1 + array.size // 64]
    assert engine._sample(array).tolist() == stored.tolist()


def test_a_weight_may_have_more_elements_than_an_axis_can():
    network = tiny.network()
    network.table = mx.broadcast_to(mx.arange(9000.0), (262_144, 9000))  # It takes no memory.
    places = np.arange(0, network.table.size, 1 + network.table.size // 64)
    assert engine._sample(network.table).tolist() == (places % 9000).tolist()
    assert outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer()).rank("?", ["yes", "no"])
