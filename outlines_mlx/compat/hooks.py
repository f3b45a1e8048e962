"""The only changes made to Outlines, which has no extension points for either.

1. `outlines.generate` and `outlines.samplers`, dropped after Outlines 1.0, are ours.
2. `outlines.Generator(model, T)` hands `T` to our model instead of compiling it against a lossy
   vocabulary. Every other model takes the stock path.

Both are applied when Outlines is imported, before or after this package.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ALIASES = {f"outlines.{name}": f"outlines_mlx.{name}" for name in ("generate", "samplers")}


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    if "outlines" in sys.modules:
        _patch(sys.modules["outlines"])


class _Finder:
    """Resolves the aliases, and patches Outlines as soon as it has been imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _ALIASES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if name == "outlines" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])


def _patch(outlines: ModuleType) -> None:
    def import_alias(name: str) -> ModuleType:
        if f"outlines.{name}" not in _ALIASES:
            raise AttributeError(f"module 'outlines' has no attribute {name!r}")
        return importlib.import_module(f"outlines.{name}")

    vars(outlines)["__getattr__"] = import_alias

    generator_class = outlines.generator.SteerableGenerator
    stock_init = generator_class.__init__

    @functools.wraps(stock_init)
    def init(self: Any, model: Any, output_type: Any, backend_name: str | None = None) -> None:
        if hasattr(type(model), "_outlines_processor"):
            self.model = model
            self.logits_processor = model._outlines_processor(output_type, backend_name)
        else:
            stock_init(self, model, output_type, backend_name)

    generator_class.__init__ = init
