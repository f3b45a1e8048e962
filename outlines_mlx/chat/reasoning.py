"""How a model writes its reasoning, and what switches it on."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..tokens.vocabulary import shared_length
from .template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate, Variables

Markers = tuple[str, str]

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_THOUGHT = "A sample thought"
# The keys of a message under which templates look for its reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Reasoning:
    """`opening` leads from the start of a turn to the reasoning, `closing` from it to the answer.

    Unless `is_exact`, the template has not shown what whitespace goes around the closing marker.
    """

    opening: str
    closing: str
    is_exact: bool

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def stop(self) -> str:
        """What the model writes to end its reasoning. The rest of `closing` is written for it."""
        return first_marker(self.closing)

    @property
    def is_channel(self) -> bool:
        """Whether the reasoning is a message of its own, after which the answer has a header."""
        return self.closing.strip() != self.stop

    def is_open(self, turn: str) -> bool:
        _, start, rest = turn.rpartition(self.start)
        return bool(start) and self.stop not in rest

    def opened(self, text: str) -> str:
        """`text` with an open block at its end, in place of any empty one."""
        bare = self.without_empty_block(text)
        return bare + (self.opening if bare == text else self.opening.lstrip())

    def closed(self, text: str) -> str:
        """`text`, which ends inside a block, with that block closed."""
        return text + (self.closing if self.is_exact else f"\n{self.closing}\n\n")

    def without_empty_block(self, text: str) -> str:
        text = re.sub(rf"{re.escape(self.start)}\s*{re.escape(self.stop)}\s*\Z", "", text)
        for marker in (self.closing.strip(), self.start):
            if text.rstrip().endswith(marker):
                text = text.rstrip().removesuffix(marker)
        return text


class Switch(NamedTuple):
    """The template's variables with reasoning off, and on."""

    off: Variables
    on: Variables

    def position(self, given: Variables) -> bool | None:
        """Whether the user's own variables turn reasoning on; None if they do not say."""
        said = (given[name] != off for name, off in self.off.items() if name in given)
        return next(said, None)


def read_switch(template: ChatTemplate) -> Switch:
    """Every variable that is named after reasoning, and changes the prompt."""

    def changes(name: str, off: object, on: object) -> bool:
        texts = {template.sample([ASKED], {name: value}) for value in (off, on)}
        return len(texts) == 2 and all(texts)

    values: dict[str, tuple[object, object]] = {}
    for name in sorted(template.words):
        is_flag = re.search("think|reason", name) and not re.search("effort|budget", name)
        if is_flag and changes(name, False, True):
            is_negative = bool(re.match("no_?|disable|skip", name))
            values[name] = is_negative, not is_negative
    for name, off, on in [
        ("thinking_mode", "chat", "thinking"),
        ("reasoning_effort", "none", "high"),
    ]:
        is_off_by_default = template.sample([ASKED], {name: off}) == template.sample([ASKED])
        if not values and (is_off_by_default or name == "thinking_mode") and changes(name, off, on):
            values[name] = off, on
    values.setdefault("enable_thinking", (False, True))
    return Switch(*({name: pair[i] for name, pair in values.items()} for i in (0, 1)))


def nearest_effort(template: ChatTemplate, variables: Variables, effort: str) -> str:
    """Templates accept different levels of `reasoning_effort`. Of two as near, the higher wins."""
    wanted = EFFORTS.index(effort)
    levels = sorted(EFFORTS, key=lambda level: abs(EFFORTS.index(level) - wanted - 0.1))
    accepted = (e for e in levels if template.sample([ASKED], {**variables, "reasoning_effort": e}))
    return next(accepted, effort)


def read_reasoning(
    template: ChatTemplate, switch: Switch, known: Markers | None, given: Markers | None
) -> Reasoning | None:
    """What the template shows, or else what the tokenizer's `known` markers suggest."""
    shown = _shown(template, switch, dict.fromkeys(REASONING_KEYS, _THOUGHT))
    if shown and not (given and given != (shown.start, shown.stop)):
        return shown
    off, on = (between(template.sample([ASKED], variables), QUESTION) for variables in switch)
    markers = given or _switched(off, on) or known or _named(template.sample([ASKED], switch.on))
    if not markers:
        return None
    start, stop = (marker.strip() for marker in markers)
    plain = between(template.sample([ASKED, ANSWERED], switch.off, closed=True), QUESTION, ANSWER)
    header = answer_header(off, plain)
    header = header if header.strip() and stop not in header else ""
    inline = _shown(template, switch, {"content": f"{start}{_THOUGHT}{stop}{ANSWER}"})
    if inline and (inline.opening.removeprefix(header), inline.closing) != (start, stop):
        return inline  # The template did more than copy the block.

    opening = on[on.rindex(start) :] if on.rstrip().endswith(start) else markers[0]
    for text in (off, plain):
        # An empty block shows the whitespace. Its first line break belongs to the opening.
        if block := re.search(
            rf"(?:{re.escape(start)}(\s?)(\s*))?({re.escape(stop)}.*)", text, re.S
        ):
            opening = opening if block[1] is None else start + block[1]
            closing = (block[2] or "") + block[3].removesuffix(header)
            return Reasoning(opening, closing + header, is_exact=True)
    if opening == start and not given and not on.endswith(start):
        opening += "\n"
    return Reasoning(opening, markers[1] + header, is_exact=markers[1] + header != stop)


def answer_header(turn: str, answered: str) -> str:
    """What precedes a finished answer, beyond the generation prompt `turn`.

    That prompt may end in a think block, open or empty, which the finished answer leaves out.
    """
    if answered.startswith(turn):
        return answered.removeprefix(turn)
    block, header = _differing_ends(turn, answered)
    markers = re.findall(TAG, block)
    is_block = re.fullmatch(rf"\s*(?:{TAG})\w*\s*(?:{TAG})?\s*", block)
    is_header = re.search(TAG, header) and not any(marker in header for marker in markers)
    return header if is_block and is_header else ""


def _differing_ends(first: str, second: str) -> tuple[str, str]:
    """Each text from the tag or word at which the two differ."""
    shared = common_prefix(first, second, rf"{TAG}|\w+|.")
    return first.removeprefix(shared), second.removeprefix(shared)


def _shown(template: ChatTemplate, switch: Switch, keys: dict[str, str]) -> Reasoning | None:
    """From a finished answer, if the template renders its reasoning."""
    text = template.sample([ASKED, {**ANSWERED, **keys}], switch.on, closed=True)
    before, closing = between(text, QUESTION, _THOUGHT), between(text, _THOUGHT, ANSWER)
    if not (before.strip() and closing.strip()):
        return None
    turn = between(template.sample([ASKED], switch.on), QUESTION)
    opening = before.removeprefix(turn)
    if opening == before or not opening.strip():  # The generation prompt opens the block itself.
        opening = _last_marker(before)
    return Reasoning(opening, closing, is_exact=True)


def _switched(off: str, on: str) -> Markers | None:
    """From how the switch changes the end of the generation prompt."""
    own = _differing_ends(off, on)
    shared, off, on = off.removesuffix(own[0]), own[0].strip(), own[1].strip()
    if on and off:
        return (on, off) if first_marker(on) == on and first_marker(off) == off else None
    if re.fullmatch(TAG, stop := _last_marker(off)):
        return off.removesuffix(stop).strip() or _last_marker(shared).strip(), stop
    return None


def _named(prompt: str) -> Markers | None:
    """A tag like `<think>` that the prompt opens, or that its system message asks for."""
    tag = re.search(r"(?i)([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])", prompt)
    return (tag[0], f"{tag[1]}/{tag[2]}") if tag else None


def common_prefix(first: str, second: str, piece: str) -> str:
    """What both texts start with, in whole matches of the regex `piece`."""
    pieces = [re.findall(piece, text, re.S) for text in (first, second)]
    return "".join(pieces[0][: shared_length(*pieces)])


def between(text: str, first: str, second: str | None = None) -> str:
    """What follows `first`, up to `second` if that is given. "" if either is missing."""
    rest = text.partition(first)[2]
    if second is None:
        return rest
    return rest.partition(second)[0] if second in rest else ""


def first_marker(text: str) -> str:
    """The tag with which `text` starts, or else its first line."""
    found = re.match(rf"{TAG}|.*", text.strip())
    return found[0].strip() if found else ""


def _last_marker(text: str) -> str:
    """From the last tag or line of `text` to its end."""
    found = re.search(rf"(?:(?:{TAG})\w*|[^\n<>]+)\s*\Z", text)
    return found[0] if found else ""
