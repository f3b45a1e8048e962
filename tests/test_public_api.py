"""Programs written against a release keep working: what is pinned here may grow, never change."""

import inspect
import re
from pathlib import Path

import outlines_mlx
from outlines_mlx import generate, options, samplers
from outlines_mlx.engine.kv.prefix_cache import PrefixCache
from outlines_mlx.engine.selfcheck import FastPaths

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"


def signature(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield f"{name}.{member}{signature(getattr(thing, member))}"
    elif thing is outlines_mlx.Quote:
        yield name
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        bases = [base.__name__ for base in thing.__mro__[1:-3] if base.__name__[0] != "_"]
        yield f"{name} < {', '.join(bases)}".strip(" <")
    else:
        ours = [base for base in thing.__mro__ if base.__module__.startswith("outlines_mlx")]
        members = {member for base in ours for member in vars(base)}
        for member in sorted({*members, *getattr(thing, "__dataclass_fields__", ())}):
            value = getattr(thing, member, None)
            if member == "__call__" or not member.startswith("_"):
                yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def surface():
    things = {name: getattr(outlines_mlx, name) for name in outlines_mlx.__all__}
    things |= {"Generator": generate.Generator, "PrefixCache": PrefixCache, "FastPaths": FastPaths}
    lines = [line for name, thing in things.items() for line in describe(name, thing)]
    for kind in (
        options.CompleteOptions,
        options.RankOptions,
        options.ScoreOptions,
        options.SearchOptions,
    ):
        for option in kind.__annotations__:
            lines.append(f"{kind.__name__}.{option}={getattr(options.Options(), option)!r}")
    return lines


def test_the_public_surface_is_the_pinned_one():
    assert samplers is outlines_mlx.samplers
    assert surface() == PINNED.read_text().splitlines()


def test_the_docs_name_all_of_it():
    docs = " ".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    names = {re.match(r"[\w.]+", line)[0].split(".")[-1] for line in surface()}
    # These are Outlines' own interface, which its generators call.
    names -= {"__call__", "generate_batch", "generate_stream"}
    assert {name for name in names if not re.search(rf"\b{name}\b", docs)} == set()
