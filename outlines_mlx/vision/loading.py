"""What `load` needs of a vision-language model: a network, a tokenizer and a configuration."""

from collections.abc import Mapping
from typing import Any

from mlx_lm.utils import load_tokenizer
from mlx_vlm import utils

from ..errors import LoadError
from .network import VisionNetwork
from .patches import Vision


def load_vision(
    name: str, settings: Mapping[str, object], for_tokenizer: Mapping[str, object], **where: Any
) -> tuple[VisionNetwork, Any, dict[str, Any]]:
    folder = utils.get_model_path(name, revision=where.pop("revision"))
    config = utils.load_config(folder)
    if not any(value and ("vision" in key or "visual" in key) for key, value in config.items()):
        raise LoadError("it is a text model; load it without vision, or name one for pictures")
    model, processor = utils.load(str(folder), **where)
    known = vars(getattr(processor, "image_processor", processor))
    if unknown := settings.keys() - known.keys():
        listed = ", ".join(each for each in known if not each.startswith("_"))
        raise LoadError(f"its processor has no setting {min(unknown)!r}, only {listed}")
    known.update(settings)  # As arguments of a call, mlx-vlm would drop most of them.
    # The processor's own tokenizer is changed by each call on it, so we keep another.
    tokenizer = load_tokenizer(folder, dict(for_tokenizer))
    if isinstance(template := getattr(processor, "chat_template", None), str):
        tokenizer.chat_template, tokenizer.has_chat_template = template, True
    return VisionNetwork(model, Vision(model, processor)), tokenizer, config
