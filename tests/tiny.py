"""Small models for tests: random networks of real architectures, and toys with known odds."""

import dataclasses
import functools
import importlib
import importlib.resources
import json
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.base import create_attention_mask
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import outlines_mlx
from outlines_mlx.engine.costs import PassCosts
from outlines_mlx.engine.scheduler import Scheduler
from outlines_mlx.policies.features import FeatureExtractor
from outlines_mlx.policies.generate import generate
from outlines_mlx.tasks import Generate

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = """
user assistant system. The quick brown fox jumps over the lazy dog, and the dog sleeps on.
{"name": "Dana Reyes", "size": 12, "tags": ["red", "blue"], "ok": true, "note": null}
{"kind": "billing", "items": [{"price": 1.5, "paid": false}], "level": "high"}
positive negative yes no New York New York City refund exchange art artist red green blue
Colour: red. Answer: 42 1999 2024 3.14 hello world, this is a test of the tiny model.
"""

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "phi3": {},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 8},
    "gpt2": {
        "n_ctx": 2048,
        "n_positions": 2048,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 2,
        "num_key_value_heads": 4,
        "layer_norm_epsilon": 1e-5,
    },
    "mamba2": {
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 16,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": (0.0, 100.0),
        "time_step_rank": 4,
    },
    # Hybrids: attention beside a gated delta rule, and beside convolutions.
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 32,
        "block_ff_dim": 64,
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    # These two batch wrongly in mlx-lm, without an error.
    "mamba": {
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    "gemma2": {},
}

# Gemma 4, whose last two layers attend to the keys and values of the first two.
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
    "head_dim": 32,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 420,
}


@functools.cache
def _trained_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    return backend.to_str()


def byte_tokenizer(chat_template=CHATML, extra_tokens=()):
    """Byte-level BPE with some 400 tokens. It has two end tokens when it has its template."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_bpe()), eos_token="<|endoftext|>"
    )
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.chat_template = chat_template
    return tokenizer


@functools.cache
def sentencepiece_tokenizer():
    """Mistral's: 32,000 pieces with byte fallback, a BOS and a dummy space."""
    source = importlib.resources.files("mistral_common") / "data" / "tokenizer.model.v1"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source, Path(folder, "tokenizer.model"))
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        return AutoTokenizer.from_pretrained(folder)


def config(architecture, vocab_size, **overrides):
    base = {"model_type": architecture, "vocab_size": vocab_size}
    return _COMMON | base | ARCHITECTURES.get(architecture, {}) | overrides


def network(architecture="llama", vocab_size=420, seed=0, **overrides):
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(seed)
    built = module.Model(module.ModelArgs.from_dict(config(architecture, vocab_size, **overrides)))

    # At their initial size, weights give a nearly flat output that hardly depends on the context.
    def sharpen(path, weight):
        return weight * 2.5 if weight.ndim == 2 and "embed" not in path else weight

    built.update(tree_map_with_path(sharpen, built.parameters()))
    built.eval()
    return built


def model(
    architecture="llama",
    tokenizer=None,
    *,
    padding=0,
    context_length=None,
    kv_bits=None,
    **overrides,
):
    tokenizer = tokenizer or byte_tokenizer()
    built = network(architecture, len(tokenizer) + padding, **overrides)
    return outlines_mlx.from_mlxlm(built, tokenizer, context_length=context_length, kv_bits=kv_bits)


def set_limits(model, pass_cost=None, pass_cost_in_slots=None, **limits):
    """Size the passes as on another device."""
    engine = model._engine
    if pass_cost:
        in_slots = pass_cost_in_slots or engine.limits.pass_cost_in_slots
        limits["costs"] = PassCosts.pinned(pass_cost, in_slots)
    engine.limits = dataclasses.replace(engine.limits, **limits)
    return model


def add_job(scheduler, model, prompt, output_type=None, policy=generate, **options):
    """As `complete`, or another `policy`, but on a scheduler that the test steps itself."""
    task = Generate(model, output_type, **options)
    encoded = task.encode(prompt)

    def start(progress):
        return (yield from policy(task.context(encoded, progress), task.language))

    return scheduler.add(start)


def hidden_states(model, texts, features, prefix=()):
    """Each text's pooled hidden states, or its error, from one batch."""
    scheduler, extractor = Scheduler(model._engine), FeatureExtractor(features, list(prefix))
    scheduler.is_batch = len(texts) > 1
    jobs = [scheduler.add(lambda _, text=text: extractor.extract(text)) for text in texts]
    while len(scheduler):
        scheduler.step()
    return [job.error or job.result for job in jobs]


def save_checkpoint(folder, tokenizer=None, architecture="llama", **overrides):
    """A folder that `outlines_mlx.load` opens."""
    folder, tokenizer = Path(folder), tokenizer or byte_tokenizer()
    tokenizer.save_pretrained(folder)
    weights = tree_flatten(network(architecture, len(tokenizer), **overrides).parameters())
    mx.save_safetensors(str(folder / "model.safetensors"), dict(weights))
    (folder / "config.json").write_text(
        json.dumps(config(architecture, len(tokenizer), **overrides))
    )
    return folder


class Bigram(nn.Module):
    """A network whose logits depend on the last token alone."""

    def __init__(self, logits):
        super().__init__()
        self.table = mx.array(logits)
        self.layers = []

    def __call__(self, inputs, cache=None):
        return self.table[inputs]


def word_tokenizer(words, control=(), chat_template=None):
    """Every byte, and `words` as tokens of their own. The longest match wins."""
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [plain.pre_tokenize_str(word)[0][0] for word in words]
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces])
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], None, False))
    backend.pre_tokenizer, backend.decoder = plain, decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.add_tokens(list(control), special_tokens=True)
    tokenizer.chat_template = chat_template
    return tokenizer


def toy(table, *, control=(), chat_template=None, padding=0, **settings):
    """A model from `{previous token: {next token: probability}}`.

    The key "*" stands for every other previous token, and "<end>" is the end token. What a row
    leaves over is spread evenly over the tokens that it does not name.
    """
    named = {word for previous, row in table.items() for word in (previous, *row)}
    words = sorted(named - {"*", "<end>", *control})
    tokenizer = word_tokenizer(words, control, chat_template)
    size = len(tokenizer)

    def token(word):
        (only,) = tokenizer.encode(word)
        return only

    def probabilities(row):
        result = np.full(size, max(1 - sum(row.values()), 1e-9) / (size - len(row)))
        result[[token(word) for word in row]] = list(row.values())
        return result

    rows = np.tile(probabilities(table.get("*", {})), (size, 1))
    for previous, row in table.items():
        if previous != "*":
            rows[token(previous)] = probabilities(row)
    with np.errstate(divide="ignore"):
        logits = np.pad(np.log(rows), ((0, padding), (0, padding)), constant_values=5.0)
    return outlines_mlx.from_mlxlm(Bigram(logits.astype(np.float32)), tokenizer, **settings)


class Actor(nn.Module):
    """A network that follows a script. Its KV cache holds the token ids, so it sees all the text.

    `script(text)` gives the ways in which a text goes on, with their probabilities.
    """

    def __init__(self, tokenizer, script):
        super().__init__()
        self.model, self.layers = _Reader(), [None]
        self.backend, self.script = tokenizer.backend_tokenizer, script

    def __call__(self, inputs, cache=None):
        places = np.array(self.model(inputs, cache))
        odds = np.full((*places.shape[:2], self.backend.get_vocab_size()), 1e-12, np.float32)
        for index in np.ndindex(places.shape[:2]):
            text = self.backend.decode(self.model.tokens_up_to(*places[index]), False)
            for sequel, probability in self.script(text).items():
                # A mask may insist on shorter tokens.
                for start, share in ((sequel, probability), (sequel[0], 1e-7)):
                    token = self.backend.encode(start, add_special_tokens=False).ids[0]
                    odds[(*index, token)] += share
        return mx.array(np.log(odds))


class _Reader(nn.Module):
    """[B, W] -> [B, W, 2]: its hidden state is a position's own row and column."""

    def __call__(self, inputs, cache=None):
        ids = inputs[:, None, :, None].astype(mx.float32)
        mask = create_attention_mask(inputs, cache and cache[0], return_array=True)
        ids = cache[0].update_and_fetch(ids, ids)[0] if cache else ids
        self.ids = np.array(ids[:, 0, :, 0]).astype(int)
        shape = (len(ids), 1, inputs.shape[1], ids.shape[2])
        self.seen = np.broadcast_to(True if mask is None else np.array(mask), shape)
        return mx.array(np.stack(np.indices(inputs.shape), axis=-1))

    def tokens_up_to(self, row, column):
        return self.ids[row][self.seen[row, 0, column]].tolist()


def replying(cue, replies):
    """A script: after the last `cue`, one of the texts that `replies(all before it)` weighs."""

    def script(text):
        before, found, begun = text.rpartition(cue)
        given = (replies(before) if callable(replies) else replies) if found else {}
        return {
            reply[len(begun) :]: probability
            for reply, probability in given.items()
            if reply.startswith(begun) and reply != begun
        }

    return script


def actor(script, tokenizer=None, **settings):
    tokenizer = tokenizer or byte_tokenizer()
    return outlines_mlx.from_mlxlm(Actor(tokenizer, script), tokenizer, **settings)


def reference_logprobs(model, tokens):
    """[len(tokens), V] in float64, from one pass without a cache and none of the library."""
    logits = np.array(model.model(mx.array([tokens]))[0].astype(mx.float32), np.float64)
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def chat_tokens(model, text):
    messages = [{"role": "user", "content": text}]
    return model.mlx_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
