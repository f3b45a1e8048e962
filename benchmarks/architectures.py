"""Each architecture of mlx-lm that can be built tiny: its fast paths, and whether they are right.

    python benchmarks/architectures.py [--dtype bfloat16] [NAME ...]

Each network generates in a batch, ranks, shares a prefix and takes drafts back, on prompts longer
than its sliding window. Every log-probability is compared with one plain pass.
"""

import argparse
import contextlib
import copy
import dataclasses
import importlib
import io
import multiprocessing
import os
import pkgutil
import sys
from collections import defaultdict
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

import harness
import mlx.core as mx
import mlx_lm.models
import numpy as np
import tiny
from mlx_lm.models.cache import make_prompt_cache
from outlines.types import Regex

import outlines_mlx

LAYERS = 4
TOLERANCES = {"float32": 5e-3, "float16": 0.1, "bfloat16": 0.5}
SIZES = {
    420: "vocab_size num_vocab vocab_size_per_layer_input",
    512: "max_position_embeddings n_ctx n_positions model_max_length block_size",
    128: "mamba_d_ssm",
    64: "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base "
    "intermediate_size n_inner ffn_hidden_size ff_intermediate_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size share_expert_dim expert_ffn_hidden_size mamba_d_head "
    "linear_key_head_dim linear_value_head_dim",
    16: "head_dim global_head_dim swa_head_dim swa_v_head_dim v_head_dim kv_channels kv_lora_rank "
    "q_lora_rank o_lora_rank index_head_dim hidden_size_per_head hidden_size_per_layer_input "
    "query_pre_attn_scalar state_size ssm_state_size mamba_d_state mamba_head_dim index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window sliding_window_size "
    "window_size attention_window_size attention_chunk_size loop_window_size a_low_rank_dim "
    "index_block_size "
    "v_low_rank_dim gate_low_rank_dim decay_low_rank_dim ffn_dim_divisor block_multiple_of",
    LAYERS: "num_hidden_layers num_layers n_layers n_layer num_transformer_layers",
    2: "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads num_attention_groups "
    "num_experts_per_tok moe_topk sliding_window_pattern layer_group_size attn_layer_period "
    "expert_layer_period mamba_expand conv_window cla_share_factor index_n_heads "
    "index_topk_blocks linear_num_key_heads dense_attention_every_n_layers full_attention_interval",
    1: "n_group topk_group n_groups n_shared_experts num_shared_experts num_shared_expert "
    "first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq attn_layer_offset "
    "expert_layer_offset num_kv_reuse_layers zero_expert_num group_norm_size",
}
FOURS = (
    "num_attention_heads num_heads n_heads n_head swa_num_attention_heads mamba_num_heads "
    "mamba_n_heads linear_num_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts conv_kernel mamba_d_conv linear_conv_kernel_dim conv1d_width conv_L_cache "
    "time_step_rank"
)
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= dict.fromkeys(FOURS.split(), 4)
MIXED = ["sliding_attention", "full_attention"] * 2
ROPE = {"type": "yarn", "factor": 1.0, "alpha": 1.0, "rope_theta": 1e4}
ROPE["original_max_position_embeddings"] = 512
# The settings that wrappers of other architectures leave to those.
INNER = {"rms_norm_eps": 1e-5, "norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": False}
INNER |= {"mlp_only_layers": [], "norm_topk_prob": True, "conv_bias": False}
INNER |= {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
# Settings that some architectures need and others refuse. Each set is tried in turn.
VARIANTS = [
    {},
    {"num_key_value_heads": 4, "num_kv_heads": 4},
    {"layer_types": MIXED, "num_kv_shared_layers": 2, "activation_sparsity_pattern": None},
    {"layer_types": ["mamba", "attention"] * 2, "mamba_n_groups": 1, "mamba_conv_bias": True},
    {"layer_types": ["conv", "full_attention"] * 2},
    {"layer_types": ["linear_attention", "full_attention"] * 2},
    {"head_dim": 8, "num_key_value_heads": 1},
    {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    {"hybrid_override_pattern": list("M*M-")},
    {"hybrid_layer_pattern": [0, 1] * 2, "moe_layer_freq": [0, 1] * 2, "scoring_func": "sigmoid"},
    {"sliding_window_pattern": "LG", "is_moe_layer": [False, True] * 2, "layer_types": MIXED},
    {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}, "scoring_func": "sigmoid"},
    {"no_rope_layers": [1, 0] * 2, "sliding_window_layers": [0, 2]},
    {"num_query_heads": [4] * 4, "num_kv_heads": [2] * 4, "ffn_multipliers": [1.0] * 4},
    {"rope_scaling": ROPE, "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    {"rope_scaling": ROPE, "num_key_value_heads": 4, "topk_method": "greedy"},
    {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.1}, "layer_types": MIXED},
    {"rope_parameters": dict.fromkeys(MIXED, ROPE), "layer_types": MIXED},
    {"linear_attn_config": {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 32,
                            "short_conv_kernel_size": 4}, "num_experts_per_token": 2},
    {"num_shared_experts": 0, "moe_hidden_size": 32, "rope_parameters": ROPE,
     "layer_rope_theta": [1e4, 0] * 2},
    {"num_experts_per_tok": 1, "moe_top_k": 2, "first_k_dense_replace": 0, "n_shared_head": 2},
    {"block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * LAYERS},
    {"ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
     "attn_config": {"clip_qkv": 8, "kv_n_heads": 2, "rope_theta": 1e4}},
]  # fmt: skip


def required_value(field):
    """A harmless value for a setting that has no default."""
    kind = str(field.type)
    by_name = {"eps": 1e-5, "theta": 1e4, "emb_base": 10000, "step_limit": (0.0, 100.0)}
    by_name |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "hidden_act": "relu2"}
    by_name |= {"soft_cap": 30.0, "layer_types": MIXED, "expert_type": "identity"}
    for part, value in by_name.items():
        if part in field.name:
            return value
    by_kind = {"Optional": None, "Dict": None, "bool": False, "List": [], "float": 1.0, "int": 1}
    return next((value for part, value in by_kind.items() if part in kind), None)


def enliven(weight):
    """Many weights start at zero or near it, which would hide what is wrong behind them."""
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    return weight + (0.1 * mx.random.normal(weight.shape)).astype(weight.dtype)


def build(name):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    if name == "phi3small":
        return None  # It writes to fixed ids above 100,000, out of bounds in a tiny vocabulary.
    classes = [each for each in vars(module).values() if dataclasses.is_dataclass(each)]
    required = {
        field.name: required_value(field)
        for each in [*classes, module.ModelArgs]
        for field in dataclasses.fields(each)
        if field.default is field.default_factory is dataclasses.MISSING
    }
    for variant in VARIANTS:
        config = required | SMALL | variant | {"model_type": name}
        config["text_config"] = INNER | config
        with contextlib.suppress(Exception):
            mx.random.seed(0)
            network = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
            if sum(array.size for _, array in tiny.tree_flatten(network.parameters())) > 2e7:
                continue
            network.apply(enliven)
            network.eval()
            cache = make_prompt_cache(network)
            network(mx.array([[5, 6, 7]]), cache=cache)
            logits = network(mx.array([[8]]), cache=cache)
            if logits.shape == (1, 1, 420) and mx.isfinite(logits).all() and logits.std() > 0:
                return network
    return None


def agrees_with_itself(network):
    short, long = (
        network(mx.arange(5, n)[None], cache=make_prompt_cache(network)) for n in (8, 12)
    )
    return mx.abs(short - long[:, :3]).max() < TOLERANCES["float32"]


def largest_error(model):
    shared = list(range(30, 50))
    prompts = [[*shared, 60, 61, 62], [*shared, 70], [9, 8], list(range(100, 135))]
    pattern = Regex(r"[a-z]{2}( and then some|!)\d{3}")
    results = list(zip(prompts, model.complete_batch(prompts, pattern), strict=True))
    results.append((prompts[0], model.complete(prompts[0], pattern)))
    choices = ["red", "red wine", "red fox jumps over the lazy dog", "blue"]
    for prompt, ranking in zip(prompts, model.rank_batch(prompts, choices), strict=True):
        results += [(prompt, each.completion) for each in ranking]
    tiny.set_limits(model, apart_cost_in_slots=0)
    followers = [shared + [80 + row] * (1 + row % 2) for row in range(10)]
    results.append((followers[0], model.complete_batch(followers, Regex("[a-z]{4}"))[0]))
    copied = model.mlx_tokenizer.encode("Copy this: abbaabaaabbbab")
    results.append((copied, model.complete(copied, Regex("[ab]{10}"), temperature=1.0, seed=0)))
    errors = []
    for prompt, result in results:
        tokens = prompt + [token.id for token in result.tokens]
        logits = model.model(mx.array([tokens]), cache=make_prompt_cache(model.model))[0]
        logits = np.array(logits.astype(mx.float32))[len(prompt) - 1 :]
        table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        errors += [abs(t.logprob - row[t.id]) for t, row in zip(result.tokens, table, strict=False)]
    return max(errors)


def examine(name, dtype):
    """The group that an architecture belongs to, and its entry there."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            network = build(name)
    except AttributeError:
        return None  # A module of parts, not an architecture.
    except (ImportError, SystemExit):
        network = None  # It needs another package.
    if network is None:
        return "not built", name
    if not agrees_with_itself(network):
        return "not judged: at this size, plain passes of different lengths disagree", name
    network.set_dtype(getattr(mx, dtype))
    try:
        mx.eval(network(mx.array([[5, 6, 7]]), cache=make_prompt_cache(network)))
    except RuntimeError:
        return f"not judged: MLX cannot run it in {dtype} on this backend", name
    try:
        model = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer(), draft_tokens=3)
        error = largest_error(model)
    except Exception as failure:
        return "WRONG", f"{name} ({failure!r:.120})"
    paths = dataclasses.asdict(model.fast_paths)
    on = ", ".join(path for path, is_on in paths.items() if is_on) or "none"
    return (
        (on, name)
        if error <= TOLERANCES[dtype]
        else ("WRONG", f"{name} ({on}: off by {error:.2g})")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    arguments = parser.parse_args()
    # A process each: sizes that an architecture was never meant for can crash MLX.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["outlines_mlx.loading"])
    groups = defaultdict(list)
    for name in arguments.names or [m.name for m in pkgutil.iter_modules(mlx_lm.models.__path__)]:
        with ProcessPoolExecutor(1, context) as pool:
            try:
                outcome = pool.submit(examine, name, arguments.dtype).result()
            except BrokenExecutor:
                outcome = "WRONG", f"{name} (crashed)"
        if outcome:
            groups[outcome[0]].append(outcome[1])

    print(harness.describe_machine() + "\n")
    harness.print_header("fast paths on", "count", "architectures")
    for group, names in sorted(groups.items(), key=lambda entry: -len(entry[1])):
        harness.print_row(group, len(names), ", ".join(names))
    sys.exit("WRONG" in groups)


if __name__ == "__main__":
    main()
