"""Making a `Model` from a name, a folder, or what mlx-lm has loaded."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .chat.prompts import PromptEncoder
from .chat.template import ChatTemplate
from .compat import host
from .engine.engine import Engine
from .errors import LoadError
from .model import Model
from .options import is_integer
from .tokens import checkpoint
from .tokens.vocabulary import Vocabulary

mlx_lm = host.import_mlx_lm()

_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def load(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: str | mx.Dtype | None = None,
    adapter_path: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
    end_tokens: Iterable[int | str] | None = None,
    context_length: int | None = None,
) -> Model:
    """Load anything that mlx-lm loads, from the Hugging Face Hub or a folder.

    On a CPU, unquantised weights run in float32 unless `dtype` says otherwise: half precision is
    many times slower there. For the last three arguments see `from_mlxlm`.
    """
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(dtype, mx.Dtype) and dtype in _DTYPES.values()):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    name = os.path.expanduser(name_or_path)
    looks_local = name.startswith((".", "/")) or name.count("/") > 1
    if looks_local and not Path(name).is_dir():
        raise LoadError(f"cannot load the model {name!r}: there is no such folder")
    if revision is not None and Path(name).exists():
        raise ValueError("revision applies to models on the Hub, not to a folder")
    try:
        network, tokenizer, config = mlx_lm.load(
            name,
            tokenizer_config={"trust_remote_code": trust_remote_code},
            adapter_path=adapter_path and os.path.expanduser(adapter_path),
            revision=revision,
            trust_remote_code=trust_remote_code,
            return_config=True,
        )
    except Exception as error:  # From the Hub, the disk, transformers or mlx-lm.
        reason = " ".join(str(error).split())[:400]
        raise LoadError(f"cannot load the model {name!r}: {reason}") from error

    is_quantised = config.get("quantization") or config.get("quantization_config")
    if dtype is None and mx.default_device() == mx.cpu and not is_quantised:
        dtype = mx.float32
    if dtype is not None:
        network.set_dtype(dtype)
    return from_mlxlm(
        network,
        tokenizer,
        chat_template=chat_template,
        end_tokens=end_tokens,
        context_length=context_length,
    )


def from_mlxlm(
    network: nn.Module,
    tokenizer: Any,
    *,
    chat_template: str | None = None,
    end_tokens: Iterable[int | str] | None = None,
    context_length: int | None = None,
) -> Model:
    """Wrap what `mlx_lm.load` returned, or a network and a transformers tokenizer.

    Neither is changed. `chat_template` (Jinja source) replaces or supplies the tokenizer's,
    `end_tokens` (ids or names) join those that the checkpoint gives, and `context_length` replaces
    the checkpoint's.
    """
    if not isinstance(network, nn.Module):
        raise TypeError(f"the network must be an mlx.nn.Module, not {type(network).__name__}")
    if context_length is not None and not (is_integer(context_length) and context_length > 1):
        raise ValueError(f"context_length must be an integer above 1, not {context_length!r}")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise LoadError(
            f"{type(tokenizer).__name__} is not supported: "
            "exact token bytes need a transformers tokenizer with a tokenizer.json"
        )
    if not isinstance(tokenizer, mlx_lm.tokenizer_utils.TokenizerWrapper):
        tokenizer = mlx_lm.tokenizer_utils.TokenizerWrapper(tokenizer)
    if mx.default_device() == mx.cpu:
        host.advise_on_blas()

    configs = checkpoint.read_configs(network, tokenizer)
    template = ChatTemplate(tokenizer, chat_template)
    context_length = context_length or checkpoint.listed_context_length(configs, tokenizer)
    engine = Engine(network, backend.get_vocab_size(), context_length)
    width = engine.profile.logit_width

    control = template.control_tokens(backend)
    listed = {*checkpoint.listed_end_tokens(configs, tokenizer), template.turn_end(control)}
    ends = {token for token in listed if token is not None and 0 <= token < width}
    ends |= checkpoint.named_end_tokens(() if end_tokens is None else end_tokens, tokenizer, width)
    if not ends:
        raise LoadError("the checkpoint names no end token; pass end_tokens")

    vocabulary = Vocabulary.from_tokenizer(backend, width, control.values(), ends)
    return Model(engine, PromptEncoder(tokenizer, template, vocabulary, context_length), tokenizer)
