"""Does each architecture give the same numbers after transformers has saved its config again?

    python benchmarks/saved_configs.py [NAME ...]

Each network of architectures.py is built from an old spelling of its config, with each of a few
rotary settings, and from what transformers makes of that. It must agree, or be refused.
"""

import argparse
import contextlib
import copy
import dataclasses
import importlib
import io
import pkgutil
import sys
import warnings
from collections import defaultdict

import architectures
import harness
import mlx.core as mx
import mlx_lm.models
import transformers
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from outlines_mlx.checkpoints.checks import check_network
from outlines_mlx.checkpoints.config import normalise

BASES = {"rope_theta": 50.0, "rotary_emb_base": 50, "rope_local_base_freq": 7.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CHANGES = {
    "theta": BASES,
    "linear": BASES | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": BASES | {"rope_scaling": YARN},
    "partial": BASES | {"partial_rotary_factor": 0.5, "rotary_pct": 0.5},
}


def old_spelling(name, network, change):
    """Every setting that the network reads, so that no difference of defaults is measured."""
    config = dataclasses.asdict(network.args)
    defaults = transformers.AutoConfig.for_model(name).get_text_config()
    if "text_config" in config and hasattr(inner := getattr(network, "language_model", 0), "args"):
        config["text_config"] = dataclasses.asdict(inner.args)
        config["text_config"]["model_type"] = defaults.model_type
    rope = getattr(defaults, "rope_parameters", None) or {}
    for section in filter(None, [config.get("text_config"), config]):
        if section.get("rope_parameters"):
            continue
        if "rope_parameters" in section and "rope_theta" not in section:
            section["rope_parameters"] = rope  # It has no older spelling.
            continue
        section.pop("rope_parameters", None)
        if "rope_scaling" in section:
            scaling = section["rope_scaling"] or (rope if "factor" in rope else {})
            section["rope_scaling"] = {
                k: v for k, v in scaling.items() if k != "rope_theta"
            } or None
        section |= {key: value for key, value in change.items() if key in section}
    return config | {"model_type": name}


def saved_again(config):
    known = {key: value for key, value in copy.deepcopy(config).items() if value is not None}
    saved = transformers.AutoConfig.for_model(**known).to_diff_dict()
    return {key: None for key in config.keys() - known.keys() if "rope" not in key} | saved


def built(module, config, weights=None):
    mx.random.seed(0)
    network = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    if weights:
        network.load_weights(tree_flatten(weights))
    else:
        network.apply(architectures.enliven)
    network.eval()
    return network


def logits(network):
    return network(mx.arange(5, 45)[None], cache=make_prompt_cache(network))


def verdicts(name, network):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    for label, change in CHANGES.items():
        try:
            config = old_spelling(name, network, change)
            saved = saved_again(config)
            if config.get("layer_types", []) is None:  # The two may default to different orders.
                config["layer_types"] = saved.get("layer_types")
            original = built(module, config)
            wanted = logits(original)
        except Exception:
            continue  # One of the two libraries does not accept this setting here.
        # As `load` builds it, and as mlx-lm does for `from_mlxlm`.
        for route, read in (("load", normalise(saved)), ("from_mlxlm", saved)):
            try:
                again = built(module, read, original.parameters())
                error = mx.abs(logits(again) - wanted).max().item()
                check_network(again, saved)
            except Exception as failure:
                if route == "load":
                    yield "refused", f"{label}: {str(failure).splitlines()[0]}"
                continue
            if error > 1e-4:
                yield "WRONG", f"{label}, by {route}: off by {error:.2g}"
            elif route == "load":
                yield "same", label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for name in names or [each.name for each in pkgutil.iter_modules(mlx_lm.models.__path__)]:
        if name not in transformers.CONFIG_MAPPING:
            continue
        found = []
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            network = architectures.build(name)
            found = list(verdicts(name, network)) if network else []
        for verdict, detail in found:
            if verdict != "same":
                print(f"{name}: {verdict}: {detail:.150}", flush=True)
        groups[", ".join(sorted({verdict for verdict, _ in found})) or "not judged"].append(name)

    harness.print_header("outcomes", "count", "architectures")
    for group, members in sorted(groups.items()):
        harness.print_row(group, len(members), ", ".join(members))
    sys.exit(any("WRONG" in group for group in groups))


if __name__ == "__main__":
    main()
