"""Making a `Model` from a name, a folder, or what mlx-lm has loaded."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import list_repo_files
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from mlx.utils import tree_map_with_path

from .chat.control import ControlTokens
from .chat.format import Format
from .chat.prompts import PromptEncoder
from .chat.template import ChatTemplate
from .chat.tool_prompts import known_format
from .checkpoints import files, peft
from .checkpoints.checks import check_network, ignored_window, is_built_from
from .checkpoints.config import normalise
from .checkpoints.rope import short_context, with_makers_ropes
from .compat import host
from .engine.draft_model import check_same_tokens, draft_model_for
from .engine.engine import Engine
from .engine.quantised import check_kv_bits
from .errors import LoadError
from .model import Model
from .options import is_integer
from .results.decision import digest
from .tokens.vocabulary import Vocabulary

mlx_lm = host.import_mlx_lm()

_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_MAX_DRAFT_TOKENS = 64
_NO_WINDOW = "mlx-lm does not apply this model's sliding window, and gives wrong numbers past it"
_SHORT_FACTORS = (
    "this model's short LongRoPE factors end there; a larger context_length (--context-length) "
    "takes the long ones, for short prompts too"
)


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
    reasoning_markers: tuple[str, str] | None = None,
    tool_format: str | None = None,
    vision: bool | Mapping[str, object] = False,
    draft_model: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    kv_bits: int | None = None,
) -> Model:
    """Load anything that mlx-lm loads, from the Hugging Face Hub or a folder.

    On a CPU, unquantised weights run in float32 unless `dtype` says otherwise: half precision is
    many times slower there. With `vision` the model is loaded through mlx-vlm, and reads pictures;
    a mapping holds settings for its processor. `draft_model` is a name or a folder too. For the
    other arguments see `from_mlxlm`.
    """
    _check_draft_tokens(draft_tokens)
    check_kv_bits(kv_bits)
    if not isinstance(draft_model, str | os.PathLike | None):
        raise TypeError(f"draft_model must be a name or a folder, not {type(draft_model).__name__}")
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(dtype, mx.Dtype) and dtype in _DTYPES.values()):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    if tool_format is not None:
        known_format(tool_format)  # A misspelt name should not wait for the weights.
    name = _expanded(name_or_path, "the model")
    if revision is not None and Path(name).exists():
        raise ValueError("revision applies to models on the Hub, not to a folder")
    if not isinstance(vision, bool | Mapping):
        raise ValueError(f"vision must be True, False or a mapping of settings, not {vision!r}")
    adapter = os.path.expanduser(adapter_path) if adapter_path else None
    peft_folder = Path(adapter) if adapter and peft.is_peft(Path(adapter)) else None
    where: dict[str, Any] = {
        "adapter_path": None if peft_folder else adapter,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
    }
    # With mistral-common installed, transformers would pass over tokenizer.json.
    for_tokenizer = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    draft = None
    if draft_model is not None:  # The small one first, so that a mistake in its name costs little.
        draft, draft_tokenizer = _load_draft(draft_model, for_tokenizer, dtype, trust_remote_code)
    with _explained("the model", name, revision):
        if vision is False:
            network, tokenizer, config = _load_text(name, for_tokenizer, **where)
        else:
            from .vision.loading import load_vision

            settings = {} if vision is True else vision
            network, tokenizer, config = load_vision(name, settings, for_tokenizer, **where)
        if peft_folder:
            peft.apply_adapter(network, peft_folder)

    if draft is not None:
        check_same_tokens(tokenizer, draft_tokenizer)
    _cast(network, config, dtype)
    return from_mlxlm(
        network,
        tokenizer,
        chat_template=chat_template,
        end_tokens=end_tokens,
        context_length=context_length,
        reasoning_markers=reasoning_markers,
        tool_format=tool_format,
        draft_model=draft,
        draft_tokens=draft_tokens,
        kv_bits=kv_bits,
    )


def _load_text(
    name: str, for_tokenizer: Mapping[str, object], revision: str | None, **where: Any
) -> tuple[nn.Module, Any, dict[str, Any]]:
    utils, folder = mlx_lm.utils, name
    if not Path(name).exists():
        patterns = utils.DEFAULT_ALLOW_PATTERNS
        folder = utils.snapshot_download(name, revision=revision, allow_patterns=patterns)
    config = normalise(utils.load_config(Path(folder)))
    return mlx_lm.load(
        folder, tokenizer_config=for_tokenizer, model_config=config, return_config=True, **where
    )


def _load_draft(
    name_or_path: str | os.PathLike[str],
    for_tokenizer: Mapping[str, object],
    dtype: mx.Dtype | None,
    trust_remote_code: bool,
) -> tuple[nn.Module, Any]:
    name = _expanded(name_or_path, "the draft model")
    with _explained("the draft model", name, None):
        network, tokenizer, config = _load_text(
            name, for_tokenizer, None, trust_remote_code=trust_remote_code
        )
    _cast(network, config, dtype)
    return network, tokenizer


def _expanded(name_or_path: str | os.PathLike[str], what: str) -> str:
    name = os.path.expanduser(name_or_path)
    looks_local = name.startswith((".", "/")) or name.count("/") > 1
    if not name or (looks_local and not Path(name).is_dir()):
        raise LoadError(f"cannot load {what} {name!r}: there is no such folder")
    return name


@contextlib.contextmanager
def _explained(what: str, name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # From the Hub, the disk, transformers or mlx-lm.
        raise LoadError(f"cannot load {what} {name!r}: {_cause(error, name, revision)}") from error


def _check_draft_tokens(count: object) -> None:
    if count is not None and not (is_integer(count) and count in range(_MAX_DRAFT_TOKENS + 1)):
        raise ValueError(
            f"draft_tokens must be an integer from 0 to {_MAX_DRAFT_TOKENS}, or None, not {count!r}"
        )


def _cause(error: Exception, name: str, revision: str | None) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("mlx_vlm", "PIL"):
        return "for pictures, install the extra outlines-mlx[vision]"
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on the Hub, and log in with `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):  # The Hub says the same of a private one.
        return (
            "there is no such folder, and no such repository on the Hub; check the spelling, "
            "or if it is private, log in with `hf auth login`"
        )
    listed = _files(name, revision) if isinstance(error, FileNotFoundError) else []
    if "adapter_config.json" in listed and "config.json" not in listed:
        return "it is an adapter; load its base model, with the adapter's folder as adapter_path"
    if any(file.endswith(".gguf") for file in listed):
        return (
            "it holds GGUF files, which mlx-lm does not read; name the original model, "
            "or a conversion for MLX such as those of mlx-community"
        )
    message = " ".join(str(error).split())[:400]
    if "backend tokenizer" in message:
        return f"it has no tokenizer.json, and no other vocabulary could be read: {message}"
    if "Model type" in message and "mlx_vlm" not in str(error):
        return message + "; if it is for pictures, load it with vision=True (--vision)"
    return message


def _files(name: str, revision: str | None) -> list[str]:
    try:
        return os.listdir(name) if Path(name).is_dir() else list_repo_files(name, revision=revision)
    except Exception:  # The error that is being explained matters more.
        return []


def _cast(network: nn.Module, config: Mapping[str, Any], dtype: mx.Dtype | None) -> None:
    """As mlx-lm converts: a network may name weights that must keep their precision."""
    is_quantised = config.get("quantization") or config.get("quantization_config")
    if dtype is None and (is_quantised or mx.default_device() != mx.cpu):
        return
    may_cast = getattr(network, "cast_predicate", None) or (lambda path: True)

    def cast(path: str, weight: mx.array) -> mx.array:
        is_float = mx.issubdtype(weight.dtype, mx.floating)
        return weight.astype(dtype or mx.float32) if is_float and may_cast(path) else weight

    network.update(tree_map_with_path(cast, network.parameters()))


def from_mlxlm(
    network: nn.Module,
    tokenizer: Any,
    *,
    chat_template: str | None = None,
    end_tokens: Iterable[int | str] | None = None,
    context_length: int | None = None,
    reasoning_markers: tuple[str, str] | None = None,
    tool_format: str | None = None,
    draft_model: nn.Module | None = None,
    draft_tokens: int | None = None,
    kv_bits: int | None = None,
) -> Model:
    """Wrap what `mlx_lm.load` returned, or a network and a transformers tokenizer.

    Neither is changed. `chat_template` (Jinja source) replaces or supplies the tokenizer's,
    `end_tokens` (ids or names) join those that the checkpoint gives, `context_length` replaces the
    checkpoint's, and `reasoning_markers` open and close reasoning that the template does not show.
    `tool_format` names a format for tool calls, in place of the one that is found.

    `draft_model` is a smaller network with the same token ids, whose guesses change only the speed.
    Drafts are `draft_tokens` long, or by default as long as pays on this device.
    `kv_bits`, 8 or 4, quantises the KV cache, which saves memory and changes the numbers.
    """
    _check_draft_tokens(draft_tokens)
    check_kv_bits(kv_bits)
    if not isinstance(draft_model, nn.Module | None):
        raise TypeError(f"draft_model must be an mlx.nn.Module, not {type(draft_model).__name__}")
    if not isinstance(network, nn.Module):
        raise TypeError(f"the network must be an mlx.nn.Module, not {type(network).__name__}")
    if context_length is not None and not (is_integer(context_length) and context_length > 1):
        raise ValueError(f"context_length must be an integer above 1, not {context_length!r}")
    if reasoning_markers is not None and not _is_pair_of_texts(reasoning_markers):
        raise ValueError(
            f"reasoning_markers must be two texts, as in ('<think>', '</think>'), "
            f"not {reasoning_markers!r}"
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise LoadError(
            f"{type(tokenizer).__name__} is not supported: "
            "exact token bytes need a transformers tokenizer with a tokenizer.json"
        )
    # Without its files, transformers makes a tokenizer of the special tokens alone.
    if not any(piece.isalnum() for piece in backend.get_vocab(with_added_tokens=False)):
        raise LoadError("the tokenizer has no vocabulary; copy tokenizer.json into its folder")
    if not isinstance(tokenizer, mlx_lm.tokenizer_utils.TokenizerWrapper):
        tokenizer = mlx_lm.tokenizer_utils.TokenizerWrapper(tokenizer)
    if mx.default_device() == mx.cpu:
        host.advise_on_blas()

    configs = files.read_configs(network, tokenizer)
    if chat_template is None and not tokenizer.has_chat_template:
        chat_template = files.processor_template(tokenizer)
    template = ChatTemplate(tokenizer, chat_template)
    known = (tokenizer.think_start, tokenizer.think_end) if tokenizer.has_thinking else None
    given = reasoning_markers and (reasoning_markers[0], reasoning_markers[1])
    format = Format.read(template, known, given, tool_format)
    saved = files.read_beside(tokenizer, "config.json")
    window = None
    if is_built_from(network, saved):
        check_network(network, saved)
        window = ignored_window(network, saved)
    if context_length is None:
        context_length = files.listed_context_length(configs, tokenizer)
        context_length = _within(window, context_length, _NO_WINDOW)
        context_length = _within(short_context(network), context_length, _SHORT_FACTORS)
    network = with_makers_ropes(network, context_length)
    engine = Engine(network, backend.get_vocab_size(), context_length, kv_bits and int(kv_bits))
    width = engine.profile.logit_width
    engine.draft_tokens = draft_tokens
    if draft_model is not None:
        reach = files.listed_context_length(files.own_configs(draft_model), tokenizer)
        draft_model = with_makers_ropes(draft_model, context_length)
        engine.draft_model = draft_model_for(engine, draft_model, tokenizer.vocab_size, reach)

    control = ControlTokens(tokenizer, template.source, format)
    listed = {*files.listed_end_tokens(configs, tokenizer), control.turn_end}
    ends = {token for token in listed if token is not None and 0 <= token < width}
    ends |= files.named_end_tokens(() if end_tokens is None else end_tokens, tokenizer, width)
    if not ends:
        raise LoadError("the checkpoint names no end token; pass end_tokens")

    vocabulary = Vocabulary.from_tokenizer(backend, width, control.ids.values(), ends)
    origin = {**engine.fingerprint, "chat template": digest(template.source)}
    vision = network.vision if getattr(network, "takes_layout", False) else None
    encoder = PromptEncoder(
        tokenizer, template, format, control, vocabulary, context_length, origin, vision
    )
    return Model(engine, encoder, tokenizer)


def _within(limit: int | None, context_length: int | None, reason: str) -> int | None:
    if not limit or (context_length and context_length <= limit):
        return context_length
    logging.getLogger("outlines_mlx").warning(
        "outlines_mlx: the context ends at %d tokens, as %s.", limit, reason
    )
    return limit


def _is_pair_of_texts(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else ()
    return len(items) == 2 and all(isinstance(each, str) and each.strip() for each in items)
