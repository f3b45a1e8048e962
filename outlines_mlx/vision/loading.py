"""What `load` needs of a vision-language model: a network, a tokenizer and a configuration."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlx_lm.models.rope_utils import initialize_rope
from mlx_lm.utils import load_tokenizer
from mlx_vlm import utils
from transformers import dynamic_module_utils

from ..checkpoints.checks import check_network
from ..checkpoints.config import Config, normalise, text_section
from ..errors import LoadError
from .check import find_fault
from .network import VisionNetwork
from .patches import Vision

# So that two loads put back what they replace in the right order.
_REPLACING = threading.Lock()


def load_vision(
    name: str, settings: Mapping[str, object], for_tokenizer: Mapping[str, object], **where: Any
) -> tuple[VisionNetwork, Any, dict[str, Any]]:
    folder = utils.get_model_path(name, revision=where.pop("revision"))
    config = _for_mlx_vlm(utils.load_config(folder))
    if not any(value and ("vision" in key or "visual" in key) for key, value in config.items()):
        raise LoadError("it is a text model; load it without vision, or name one for pictures")
    if config["model_type"] in ("mistral3", "pixtral"):
        where["mistral_format"] = False  # mistral-common's tokenizer takes [IMG] for plain text.
    model, processor = _load(folder, config, where)
    if config["model_type"] in ("idefics3", "smolvlm"):
        _scale_ropes(model.language_model, text_section(config))
    check_network(model.language_model, config)
    if type(processor).__name__ == "LlavaProcessor":
        # mlx-vlm prefers this to a call, whose `padding` LLaVA's image processor would refuse.
        processor.process = lambda images, text, **_: processor(images=images, text=text)
    known = vars(getattr(processor, "image_processor", processor))
    if unknown := settings.keys() - known.keys():
        listed = ", ".join(each for each in known if not each.startswith("_"))
        raise LoadError(f"its processor has no setting {min(unknown)!r}, only {listed}")
    known.update(settings)  # As arguments of a call, mlx-vlm would drop most of them.
    # The processor's own tokenizer is changed by each call on it, so we keep another.
    tokenizer = load_tokenizer(folder, dict(for_tokenizer))
    if isinstance(template := getattr(processor, "chat_template", None), str):
        tokenizer.chat_template, tokenizer.has_chat_template = template, True
    check = functools.partial(find_fault, model, processor, tokenizer)
    return VisionNetwork(model, Vision(model, processor, check)), tokenizer, config


def _for_mlx_vlm(saved: Config) -> dict[str, Any]:
    """`saved`, with each setting where and as mlx-vlm looks for it."""
    config = normalise(saved)
    text = config.get("text_config") or {}
    name, tower = config.get("model_type", ""), config.get("vision_config") or {}
    if name.startswith("qwen") and tower.get("model_type") == f"{name}_vision":
        tower["model_type"] = name
    if name in ("qwen2_vl", "qwen2_5_vl"):
        config = text | config
    if name == "gemma3" and "rope_theta" in text:
        text["rope_global_base_freq"] = text["rope_theta"]
    return config


def _load(folder: Path, config: Config, where: Mapping[str, Any]) -> tuple[Any, Any]:
    """mlx-vlm takes no config, and some of its processors trust code whatever they are told."""

    def refuse(*_: object, **__: object) -> None:
        raise LoadError("it has code of its own; if you trust that, pass trust_remote_code=True")

    with _REPLACING, contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(utils, "load_config", lambda *_, **__: copy.deepcopy(config)))
        if not where["trust_remote_code"]:
            stack.enter_context(_replaced(dynamic_module_utils, "get_cached_module_file", refuse))
        model, processor = utils.load(str(folder), **where)
    return model, processor


@contextlib.contextmanager
def _replaced(module: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)


def _scale_ropes(language_model: Any, text: Config) -> None:
    """Idefics3 is built on Llama 3.1, whose scaling of positions mlx-vlm leaves out."""
    if scaling := text.get("rope_scaling"):
        length = text.get("max_position_embeddings")
        for attention in (layer.self_attn for layer in language_model.layers):
            rope = attention.rope
            attention.rope = initialize_rope(
                rope.dims, rope.base, rope.traditional, scaling, length
            )
