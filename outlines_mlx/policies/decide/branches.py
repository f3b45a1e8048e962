"""Prompt variants as tokens. They do not depend on the input, so each is tokenised once."""

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from ...chat.control import check_text
from ...chat.joining import join
from ...chat.prompts import Prompt, PromptEncoder
from ...engine.kv.prefix_cache import PrefixCache
from ...errors import PromptError
from ...options import Options
from ...questions import Wording
from ..scorer import Path
from .variants import FEW_OPTIONS, PromptVariant, Scores

_CACHED_TOKENS = 1 << 20
_CACHED_PRIORS = 1 << 18  # options
# About as many nodes cost as much as one more pass, so smaller trees are scored in one.
_SMALL_TREE = 32


class Frame(NamedTuple):
    """What the chat template puts before the user's message, and from there to the answer."""

    before: str
    after: str
    # The start of the answer, which is text and no markup.
    begun: str

    @classmethod
    def of(cls, encoder: PromptEncoder, wording: Wording, options: Options) -> "Frame":
        if options.chat is False or not (encoder.template.exists or options.chat):
            if options.template_kwargs:
                raise PromptError("without a chat template there are no template_kwargs")
            system = encoder.control.guarded(wording.system)
            return cls(f"{system}\n\n" if system else "", "\n", wording.answer)
        mark = str(secrets.randbits(64))
        messages = [{"role": "system", "content": wording.system}] if wording.system else []
        prompt = encoder.encode([*messages, {"role": "user", "content": mark}], options)
        if len(parts := (prompt.text or "").split(mark)) != 2:
            raise PromptError("questions need a chat template that shows a message once, as it is")
        return cls(
            parts[0], parts[1].replace(encoder.control.guard, ""), prompt.lead + wording.answer
        )


class Branch(NamedTuple):
    """`stem` leads from the input to the answer. Each option has a path for each spelling."""

    stem: Path
    spellings: list[list[Path]]
    # How many nodes follow the stem, and whether they are scored in rounds.
    size: int
    is_large: bool

    @property
    def paths(self) -> set[Path]:
        return {path for paths in self.spellings for path in paths}

    @property
    def depth(self) -> int:
        return len(self.stem) + max(map(len, self.paths))


class BranchCache:
    """A model's recent branches, and what it said to each of them about an empty input."""

    def __init__(self, encoder: PromptEncoder, prefix_cache: PrefixCache) -> None:
        self.encoder = encoder
        self._prefix_cache = prefix_cache
        self._branches = LRUCache[Hashable, Branch](
            _CACHED_TOKENS, lambda branch: len(branch.stem) + sum(map(len, branch.paths))
        )
        self._priors = LRUCache[Hashable, Scores](_CACHED_PRIORS, lambda it: len(it.whole) + 64)
        self._lock = threading.Lock()

    def branch(self, frame: Frame, variant: PromptVariant) -> Branch:
        key = frame.after, frame.begun, variant
        with self._lock:
            branch = self._branches.get(key)
        if branch is None:
            branch = self._tokenise(frame, variant)
            with self._lock, contextlib.suppress(ValueError):  # It is larger than the cache.
                self._branches[key] = branch
        return branch

    def prior(self, key: Hashable) -> Scores | None:
        with self._lock:
            return self._priors.get((self._prefix_cache._times_cleared, key))

    def keep_prior(self, key: Hashable, scores: Scores) -> None:
        with self._lock:
            self._priors[self._prefix_cache._times_cleared, key] = scores

    def _tokenise(self, frame: Frame, variant: PromptVariant) -> Branch:
        encoder = self.encoder
        encoder.check_size("the question", variant.text)
        encoder.check_size("an option", max(variant.labels, key=len))
        stem = encoder.encode_markup(check_text(variant.text).encode(), frame.after)
        # After "Answer:" a word starts with a space; after a quote or a line break it does not.
        begun = frame.begun.rstrip(" ")
        is_spaced = begun != frame.begun or begun[-1:].isalnum() or begun.endswith(":")
        stem += encoder.vocabulary.encode(check_text(begun).encode())

        spellings = _spellings(variant.labels, " " if is_spaced else "")
        texts = [
            (i, text, is_main) for i, own in enumerate(spellings) for text, is_main in own.items()
        ]
        context, paths, _ = join(encoder.vocabulary, Prompt(stem, text=""), [it[1] for it in texts])
        # A path that ends at the first token past the prompt costs nothing to score.
        shortest = len(stem) - len(context) + 1
        kept: list[list[Path]] = [[] for _ in variant.labels]
        for (index, _, is_main), path in zip(texts, paths, strict=True):
            if is_main or len(path) <= shortest:
                kept[index].append(path)
        if variant.is_abridged and variant.is_listed:
            kept = _starts(kept)
        size = len({path[:n] for own in kept for path in own for n in range(1, len(path))})
        is_large = variant.is_abridged and not variant.is_listed and size > _SMALL_TREE
        return Branch(tuple(context), kept, size, is_large)


def _starts(spellings: list[list[Path]]) -> list[list[Path]]:
    """Each path as far as the first token at which no other label can be meant."""
    labels_at = Counter(
        start
        for paths in spellings
        for start in {path[:n] for path in paths for n in range(1, len(path))}.union(paths)
    )

    def start_of(path: Path) -> Path:
        return next((path[:n] for n in range(1, len(path)) if labels_at[path[:n]] == 1), path)

    return [list(dict.fromkeys(map(start_of, paths))) for paths in spellings]


def _spellings(labels: Sequence[str], space: str) -> list[dict[str, bool]]:
    """Each label's spellings, and whether each is worth scoring at any length.

    One that two labels have in common, such as "Us" of "us" and "US", counts for neither.
    """
    cases = [dict.fromkeys([it, it[0].upper() + it[1:], it.lower(), it.upper()]) for it in labels]
    uses = Counter(text for own in cases for text in own)
    spellings = []
    for label, own in zip(labels, cases, strict=True):
        main = {label}
        if len(labels) <= FEW_OPTIONS:
            main |= {label[0].upper() + label[1:], label.lower()}
        texts = [text for text in own if text == label or uses[text] == 1]
        spellings.append({gap + t: gap == space and t in main for t in texts for gap in ("", " ")})
    return spellings
