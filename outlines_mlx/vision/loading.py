"""What `load` needs of a vision-language model: a network, a tokenizer and a configuration."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from mlx_lm.utils import load_tokenizer
from mlx_vlm import utils
from transformers import dynamic_module_utils

from ..errors import LoadError
from .check import find_fault
from .network import VisionNetwork
from .patches import Vision

_PATCHING = threading.Lock()


def load_vision(
    name: str, settings: Mapping[str, object], for_tokenizer: Mapping[str, object], **where: Any
) -> tuple[VisionNetwork, Any, dict[str, Any]]:
    folder = utils.get_model_path(name, revision=where.pop("revision"))
    config = utils.load_config(folder)
    if not any(value and ("vision" in key or "visual" in key) for key, value in config.items()):
        raise LoadError("it is a text model; load it without vision, or name one for pictures")
    with contextlib.nullcontext() if where["trust_remote_code"] else _without_remote_code():
        model, processor = utils.load(str(folder), **where)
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


@contextlib.contextmanager
def _without_remote_code() -> Iterator[None]:
    """Some of mlx-vlm's processors pass `trust_remote_code=True`, whatever they are told."""

    def refuse(*_: object, **__: object) -> None:
        raise LoadError("it has code of its own; if you trust that, pass trust_remote_code=True")

    with _PATCHING:  # So that two loads restore the function in the right order.
        fetch = dynamic_module_utils.get_cached_module_file
        dynamic_module_utils.get_cached_module_file = refuse
        try:
            yield
        finally:
            dynamic_module_utils.get_cached_module_file = fetch
