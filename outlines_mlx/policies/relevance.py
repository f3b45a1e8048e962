"""How relevant a document is to a query: how much likelier the query makes it, as its answer.

By Bayes' rule this orders documents as the likelihood of the query after each would, and yet the
query is read once. It needs no following of instructions, at which small models fail.
"""

import numpy as np

from ..engine.protocol import ForwardRequest, LogitsQuery, Policy, Progress

# The gain, in nats, that scores 0.75. A logistic would round long documents' gains to 0 and 1.
_CLEAR_GAIN = 5.0


def token_logprobs(context: list[int], tokens: list[int], progress: Progress) -> Policy[np.ndarray]:
    queries = [LogitsQuery(at, tokens=(token,)) for at, token in enumerate(tokens, len(context))]
    results = (yield ForwardRequest(context + tokens[:-1], queries)) if tokens else []
    return np.array([each.logprob(token) for each, token in zip(results, tokens, strict=True)])


def relevance(after_query: np.ndarray, after_nothing: np.ndarray) -> float:
    """From 0 to 1, given the log-probabilities of a document's tokens."""
    gain = float((after_query - after_nothing).sum())
    return 0.5 + 0.5 * gain / (_CLEAR_GAIN + abs(gain)) if len(after_query) else 0.0
