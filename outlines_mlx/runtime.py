"""A loaded model as tasks use it: its engine, its prompts and its caches of compiled things."""

import functools

from .chat.prompts import PromptEncoder
from .constraints.compiler import Compiler
from .engine.engine import Engine
from .engine.kv.prefix_cache import PrefixCache
from .engine.selfcheck import FastPaths
from .engine.worker import Worker
from .options import is_integer
from .policies.decide import BranchCache
from .policies.generate import Toolbox


class Runtime:
    def __init__(self, engine: Engine, encoder: PromptEncoder) -> None:
        self._engine = engine
        self._encoder = encoder
        self._compiler = Compiler(encoder.vocabulary)
        self._toolbox = Toolbox(encoder, engine)
        self._branch_cache = BranchCache(encoder, engine.prefix_cache)

    @functools.cached_property
    def _worker(self) -> Worker:
        """Runs the calls of asyncio programs, and those of any server of this model."""
        return Worker(self._engine)

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(self._encoder.vocabulary.end_tokens)

    @property
    def context_length(self) -> int | None:
        return self._engine.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._encoder.template.exists

    @property
    def fast_paths(self) -> FastPaths:
        """Which fast paths gave the right numbers on this network, and so are in use."""
        return self._engine.profile.paths

    @property
    def prefix_cache(self) -> PrefixCache:
        """The caches of recent prompts: set its `max_bytes`, or `clear()` it."""
        return self._engine.prefix_cache

    @property
    def batch_bytes(self) -> int:
        """The memory that one batch's caches may take. Long rows run fewer at once."""
        return self._engine.batch_bytes

    @batch_bytes.setter
    def batch_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 1:
            raise ValueError(f"batch_bytes must be a positive integer, not {size!r}")
        self._engine.batch_bytes = size

    @property
    def max_batch_size(self) -> int:
        """How many rows may share a pass. Until it is set, it follows the device and its memory."""
        return self._engine.max_batch_size

    @max_batch_size.setter
    def max_batch_size(self, size: int | None) -> None:
        if size is not None and not (is_integer(size) and size > 0):
            raise ValueError(f"max_batch_size must be a positive integer or None, not {size!r}")
        self._engine.chosen_batch_size = size and int(size)
