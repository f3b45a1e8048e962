"""Running several policies in the passes of one, as branches from the text that they share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...engine.protocol import NODES_KEPT, ForwardRequest, Policy, Result
from ...tokens.vocabulary import shared_length

_NODES_AT_ONCE = 1024
# The last tokens of a text may merge with what follows, and some caches cannot rewind.
_UNSETTLED = 3


def in_lockstep(policies: Sequence[Policy[Result]]) -> Policy[list[Result]]:
    """Their results. They take as many passes as the slowest of them."""
    results: list[Any] = [None] * len(policies)
    replies: dict[int, Any] = dict.fromkeys(range(len(policies)))
    while True:
        requests = {}
        for index, reply in replies.items():
            try:
                requests[index] = policies[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
        if not requests:
            return results
        answers = iter((yield _merged(list(requests.values()))))
        replies = {index: [next(answers) for _ in it.queries] for index, it in requests.items()}


def _merged(requests: list[ForwardRequest]) -> ForwardRequest:
    first = requests[0].tokens
    shared = min(
        min(shared_length(first, it.tokens), min(query.at for query in it.queries) - _UNSETTLED)
        for it in requests
    )
    shared, queries, stems = max(1, shared), [], 0
    for request in requests:
        stem = tuple(request.tokens[shared:])
        queries += [dataclasses.replace(it, branch=stem + it.branch) for it in request.queries]
        stems += len(stem)
    keep = 2 * stems + NODES_KEPT
    return ForwardRequest(
        first[:shared], queries, keep + len(queries), keep=keep, nodes_at_once=_NODES_AT_ONCE
    )
