"""Running a user's own policy, which asks about continuations of its prompt."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..engine.protocol import NODES_AT_ONCE, NODES_KEPT, ForwardRequest, LogitsQuery, Policy, Result
from ..options import is_integer
from ..tokens.vocabulary import shared_length
from .context import RequestContext


@dataclass(frozen=True)
class Probe:
    """Which token follows the prompt and the ids in `after`?

    The reply is a dict of log-probabilities by token id: first the `top` likeliest tokens, best
    first, and then those of `tokens`.
    """

    after: Sequence[int] = ()
    tokens: Sequence[int] = ()
    top: int = 0


# Given the prompt's ids, it yields lists of probes, is sent their replies, and returns a result.
CustomPolicy: TypeAlias = Callable[
    [list[int]], Generator[Sequence[Probe], list[dict[int, float]], Result]
]


def run_custom(ctx: RequestContext, policy: CustomPolicy[Result]) -> Policy[Result]:
    steps = policy(list(ctx.prompt.tokens))
    if not isinstance(steps, Generator):
        raise TypeError("a policy must be a generator function, which yields lists of Probes")
    try:
        probes = next(steps)
        while True:
            results = yield _forward(ctx, probes)
            replies = [
                {token: result.logprob(token) for token in (*result.top, *map(int, probe.tokens))}
                for probe, result in zip(probes, results, strict=True)
            ]
            probes = steps.send(replies)
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()


def _forward(ctx: RequestContext, probes: Sequence[Probe]) -> ForwardRequest:
    if not (isinstance(probes, Sequence) and all(isinstance(each, Probe) for each in probes)):
        raise TypeError(f"a policy yields a list of Probes, not {probes!r:.60}")
    if not probes:
        return ForwardRequest([], [])
    prompt, check_ids = ctx.prompt.tokens, ctx.encoder.check_ids
    paths = [prompt[-1:] + check_ids(each.after) for each in probes]
    depth = max(map(len, paths))
    ctx.encoder.check_fits("the prompt with its longest probe", len(prompt) - 1 + depth)
    # What all probes share is a plain sequence, and the rest a tree that later requests extend.
    shared = min(min(shared_length(paths[0], path), len(path) - 1) for path in paths)
    trunk = prompt[:-1] + paths[0][:shared]
    queries = []
    for probe, path in zip(probes, paths, strict=True):
        if not (is_integer(probe.top) and probe.top >= 0):
            raise ValueError(f"a probe's top must be an integer of at least 0, not {probe.top!r}")
        at, branch = len(prompt) - 1 + len(path), tuple(path[shared:])
        queries.append(LogitsQuery(at, branch, check_ids(probe.tokens), top=int(probe.top)))
    if len(queries) == 1:
        return ForwardRequest(prompt + paths[0][1:], queries)
    keep = NODES_KEPT + depth
    return ForwardRequest(trunk, queries, reserve=keep + NODES_AT_ONCE, keep=keep)
