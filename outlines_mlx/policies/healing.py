"""Token healing: letting an output's first token start inside the prompt.

After "Answer: " a model expects " yes", a token that holds the prompt's last space. So the end of
the prompt is taken back, and the first tokens must spell it again: as the prompt had it (an echo),
or with a token that goes on into the output.
"""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from ..chat.joining import retokenisable_tail
from ..constraints.constraint import FreeText, Grammar, State
from ..constraints.walks import next_bytes
from ..errors import ConstraintError
from ..tokens.vocabulary import BYTES, Mask, Vocabulary, allows, shared_length, tokens_in
from .context import RequestContext

# A prompt that ends in one of these has ended a sentence or a line, and no token.
_FINISHED = (b".", b"!", b"?", b"\n")


class Start(NamedTuple):
    """An output is written after `context`, from `state`. It first spells the tokens of `echo`."""

    context: list[int]
    state: State
    echo: tuple[int, ...] = ()

    @property
    def is_free(self) -> bool:
        state = self.state.inner if isinstance(self.state, _HealingState) else self.state
        return isinstance(state, FreeText)

    def echoed(self, output: list[int] | tuple[int, ...]) -> int:
        """How many of the first tokens of `output` are the prompt's own."""
        return shared_length(self.echo, tuple(output[: len(self.echo)]))


def healed_start(ctx: RequestContext, grammar: Grammar | None) -> Start:
    """Where to write a text of `grammar`, or free text."""
    vocabulary, prompt = ctx.vocabulary, ctx.prompt
    state = grammar.start(vocabulary) if grammar else FreeText(vocabulary.free_mask)
    unhealed = Start(prompt.tokens, state)
    # Free text needs no help to write a lead. A logits processor would take an echo for output.
    lead = vocabulary.encode(prompt.lead.encode()) if grammar else []
    if not (echo := lead or _open_tail(ctx)) or ctx.options.logits_processors:
        return unhealed
    try:
        first_bytes = bytes(next_bytes(grammar.start(BYTES))) if grammar else bytes(range(256))
    except ConstraintError:  # The grammar names tokens, so it says itself where they start.
        return unhealed
    if lead and first_bytes.isspace():  # As in a ranking, a text's own space is the lead.
        return unhealed

    steps = [_step(vocabulary, grammar, state, first_bytes, echo[n:]) for n in range(len(echo))]
    while steps and not lead and steps[0].only_echoes:
        del steps[0], echo[0]
    if not steps:
        return unhealed
    context = prompt.tokens if lead else prompt.tokens[: -len(echo)]
    return Start(context, _HealingState(vocabulary, steps, state), tuple(echo))


def _open_tail(ctx: RequestContext) -> list[int]:
    """The prompt's last tokens, as far back as a longer token could stand for them."""
    vocabulary, prompt = ctx.vocabulary, ctx.prompt
    if prompt.text is None or prompt.is_at_answer:
        return []
    tail = retokenisable_tail(vocabulary, prompt.tokens[1:])
    if vocabulary.decode(tail).endswith(_FINISHED):
        return []
    while tail and not vocabulary.has_longer(vocabulary.decode(tail)):
        del tail[0]
    return tail


class _Step(NamedTuple):
    """The legal tokens where `overlap` bytes of the prompt are left, which start with `echo`."""

    overlap: int
    echo: int
    mask: Mask
    forced: int | None

    @property
    def only_echoes(self) -> bool:
        return self.forced == self.echo


def _step(
    vocabulary: Vocabulary,
    grammar: Grammar | None,
    state: State,
    first_bytes: bytes,
    echo: list[int],
) -> _Step:
    overlap, forced = vocabulary.decode(echo), state.forced_bytes()
    canonical = vocabulary.encode(overlap + forced) if forced else []
    # The last of these tokens might merge with what the model writes next.
    settled = canonical[:-1] if vocabulary.has_longer(overlap + forced) else canonical
    if len(vocabulary.decode(settled)) >= len(overlap):
        spelling = vocabulary.spellings[canonical[0]]
        legal = [canonical[0] if spelling.startswith(overlap) else echo[0]]
    else:
        ends = _token_ends(vocabulary, overlap)
        legal = [echo[0], *(ends.legal(grammar) if ends.may_start_with(first_bytes) else ())]
    return _Step(len(overlap), echo[0], vocabulary.mask(legal), None if legal[1:] else legal[0])


class _TokenEnds:
    """The tokens that go on past `prefix`, and a vocabulary of what they have after it."""

    def __init__(self, vocabulary: Vocabulary, prefix: bytes) -> None:
        spellings = vocabulary.spellings
        self._tokens = [t for t in vocabulary.starting_with(prefix) if spellings[t] != prefix]
        ends = [spellings[token][len(prefix) :] for token in self._tokens]
        self._first_bytes = {end[0] for end in ends}
        # With the single bytes, every text can be spelled, as the grammar backends require.
        self._ends = Vocabulary([*BYTES.spellings, *ends], (), BYTES.end_tokens)
        self._canonical = np.array([self._ends.token_of(end) for end in ends], np.intp)

    def may_start_with(self, first_bytes: bytes) -> bool:
        return not self._first_bytes.isdisjoint(first_bytes)

    def legal(self, grammar: Grammar | None) -> list[int]:
        if grammar is None:
            return self._tokens
        is_legal = np.isin(self._canonical, tokens_in(grammar.start(self._ends).mask()))
        return np.array(self._tokens)[is_legal].tolist()


_ENDS: weakref.WeakKeyDictionary[Vocabulary, LRUCache[bytes, _TokenEnds]]
_ENDS, _ENDS_LOCK = weakref.WeakKeyDictionary(), threading.Lock()


def _token_ends(vocabulary: Vocabulary, prefix: bytes) -> _TokenEnds:
    with _ENDS_LOCK:
        cache = _ENDS.setdefault(vocabulary, LRUCache(64))
        if prefix not in cache:
            cache[prefix] = _TokenEnds(vocabulary, prefix)
        return cache[prefix]


class _HealingState(State):
    """`inner` once the prompt has been spelled again."""

    def __init__(self, vocabulary: Vocabulary, steps: list[_Step], inner: State) -> None:
        self._vocabulary, self._steps, self.inner = vocabulary, steps, inner

    def mask(self) -> Mask:
        return self._steps[0].mask if self._steps else self.inner.mask()

    def accepting(self) -> bool:
        return not self._steps and self.inner.accepting()

    def forced_token(self) -> int | None:
        return self._steps[0].forced if self._steps else self.inner.forced_token()

    def advance(self, token: int) -> bool:
        if not self._steps:
            return self.inner.advance(token)
        step = self._steps[0]
        if not allows(step.mask, token):
            return False
        self._steps = self._steps[1:] if token == step.echo else []
        rest = self._vocabulary.spellings[token][step.overlap :]
        return all(map(self.inner.advance, self._vocabulary.encode(rest)))

    def fork(self) -> _HealingState:
        return _HealingState(self._vocabulary, self._steps, self.inner.fork())
