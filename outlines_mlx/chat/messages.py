"""Checking messages, and fitting them to a template so that the model sees every one."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import pictures
from ..errors import PromptError
from .reasoning import REASONING_KEYS
from .template import ChatTemplate, Message, Variables
from .tools import PLAIN, Calls, ToolFormat

Rewrite = Callable[[Sequence[Message]], list[Message]]

_INSTRUCTING = ("system", "developer")
# The user did not write these, and could not mend them, so their flaws are read past.
_PRODUCED = ("assistant", "tool")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_messages(prompt: Sequence[Any]) -> list[Message]:
    """Check a list of messages. Each gets its content as one text."""
    messages: list[Message] = []
    shown: list[pictures.Picture] = []
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"message {index} must be a dict with a role and content")
        is_produced = message["role"] in _PRODUCED
        message = _mended(message) if is_produced else message
        content, calls = message.get("content"), message.get("tool_calls") or []
        if not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
            raise PromptError(f"each tool call of message {index} needs a function with a name")
        if content is None and (calls or is_produced):
            content = ""
        elif isinstance(content, list | tuple):
            content = pictures.joined(content, shown)
        elif pictures.has_picture(content):
            content = pictures.joined([content], shown)
        if not isinstance(content, str):
            raise PromptError(f"the content of message {index} must be text, or texts and pictures")
        # Templates take any message that has the key for a call.
        rest = {key: value for key, value in message.items() if key != "tool_calls" or calls}
        thoughts = (rest[key] for key in REASONING_KEYS if isinstance(rest.get(key), str))
        if calls and (thought := next(filter(None, thoughts), None)):
            rest |= dict.fromkeys(REASONING_KEYS, thought)  # Each template reads one of these.
        messages.append({**rest, "content": content})
    return messages


def _mended(value: Any) -> Any:
    """JSON data with U+FFFD for each half of a character, as a text that was cut leaves one."""
    if isinstance(value, str) and _SURROGATE.search(value):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return {_mended(key): _mended(item) for key, item in value.items()}
    return list(map(_mended, value)) if isinstance(value, list | tuple) else value


def fit(template: ChatTemplate, messages: list[Message], variables: Variables) -> list[Message]:
    """`messages` with as few changes as make the template show all of them.

    Templates drop what they were not written for without a word. So each way is tried on a copy
    that has a mark in place of every text, until all the marks are rendered.
    """
    if not template.exists or [each["role"] for each in messages] == ["user"]:
        return messages
    always: list[Rewrite] = [] if template.may_read("developer") else [_without_developer]
    if not (template.may_read("tool") or template.may_read("tool_calls")):
        always.append(calls_as_text)
    marked, marks = _marked(messages)
    missing = None
    for rewrites in _combinations(always, marked):
        text = template.sample(_rewritten(marked, rewrites), variables)
        lost = [index for mark, index in marks.items() if mark not in text]
        if not lost and _PYTHON_DICT not in text:
            return _rewritten(messages, rewrites)
        missing = lost[0] if text and lost else missing
    if missing is None:
        return messages  # Rendering them gives the template's own complaint.
    role = messages[missing]["role"]
    raise PromptError(f"the chat template has no place for message {missing}, of the role {role!r}")


def calls_as_text(messages: Sequence[Message], format: ToolFormat = PLAIN) -> list[Message]:
    """Tool calls in the assistant's text, and their results as the user's."""
    names: dict[object, str] = {}  # Some clients number the calls of each turn anew.
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            names |= {call.get("id"): function_of(call)["name"] for call in calls}
            text = "\n".join(filter(None, [message["content"], format.written(_calls_in(message))]))
            thoughts = {key: message[key] for key in REASONING_KEYS if key in message}
            message = {"role": message["role"], "content": text, **thoughts}
        elif message["role"] == "tool":
            name = names.get(message.get("tool_call_id"), message.get("name", "a tool"))
            message = {"role": "user", "content": f"Result of {name}: {message['content']}"}
        if message["role"] == "user" and index and messages[index - 1]["role"] == "tool":
            message = _merged([plain.pop(), message], "\n")
        plain.append(message)
    return plain


def _calls_in(message: Message) -> Calls:
    functions = map(function_of, message.get("tool_calls", ()))
    return tuple((each["name"], _as_text(each.get("arguments") or {})) for each in functions)


def _no_reasoning_beside_text(messages: Sequence[Message]) -> list[Message]:
    """gpt-oss has one place for the two, before a call."""
    return [
        {key: it for key, it in each.items() if key not in REASONING_KEYS}
        if each["content"] and "tool_calls" in each
        else each
        for each in messages
    ]


def _no_empty_answers(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates refuse one."""
    return [m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m]


def _short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's older templates insist on nine letters or digits."""

    def short(holder: Message, key: str) -> Message:
        if key not in holder:
            return holder
        return {**holder, key: hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]}

    return [
        {**each, "tool_calls": [short(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else short(each, "tool_call_id")
        for each in messages
    ]


def _without_developer(messages: Sequence[Message]) -> list[Message]:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def _one_system(messages: Sequence[Message]) -> list[Message]:
    """The instructions at the start become one. Later ones keep their place, as the user's."""
    first = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    system = [{**_merged(first), "role": "system"}] if first else []
    return [*system, *_no_system(messages[len(first) :])]


def _no_system(messages: Sequence[Message]) -> list[Message]:
    return _as_user(messages, lambda role: role in _INSTRUCTING)


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Only roles that every template has, and no two turns in a row by one of them."""
    known = _as_user(messages, lambda role: role not in (*_INSTRUCTING, "assistant", "tool"))
    turns: list[Message] = []
    for message in known:
        is_repeat = turns and turns[-1]["role"] == message["role"] == "assistant"
        is_repeat = is_repeat and not turns[-1].get("tool_calls")
        turns.append(_merged([turns.pop(), message]) if is_repeat else message)
    first = next((i for i, m in enumerate(turns) if m["role"] not in _INSTRUCTING), None)
    if first is not None and turns[first]["role"] == "assistant":  # A greeting.
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _as_user(messages: Sequence[Message], is_included: Callable[[str], bool]) -> list[Message]:
    """Messages of these roles, joined with the user's next to them."""
    result: list[Message] = []
    for is_user, group in itertools.groupby(
        messages, lambda m: m["role"] == "user" or is_included(m["role"])
    ):
        run = list(group)
        result += [{**_merged(run), "role": "user"}] if is_user else run
    return result


def _merged(messages: Sequence[Message], separator: str = "\n\n") -> Message:
    return {**messages[-1], "content": separator.join(each["content"] for each in messages)}


def _with_arguments(convert: Callable[[Any], object]) -> Rewrite:
    def converted(call: Message) -> Message:
        function = function_of(call)
        function = {**function, "arguments": convert(function.get("arguments", {}))}
        return {"type": "function", **call, "function": function}

    return lambda messages: [
        {**m, "tool_calls": list(map(converted, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_data(arguments: object) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments, str):
            return _mended(json.loads(arguments.strip() or "{}"))
    return arguments


def _is_call(call: object) -> bool:
    function = function_of(call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def function_of(call: Message) -> Message:
    return call.get("function", call)


def arguments_of(function: Message) -> Mapping[str, object]:
    data = _as_data(function.get("arguments") or {})
    return data if isinstance(data, Mapping) else {"input": data}


# Most templates want arguments as data, some as text. The earlier a rewrite, the less it changes.
_AS_DATA, _AS_TEXT = _with_arguments(_as_data), _with_arguments(_as_text)
_REWRITES = (
    *(_AS_TEXT, _short_ids, _no_reasoning_beside_text, _no_empty_answers),
    *(_without_developer, _one_system, _no_system, calls_as_text, _alternating),
)
# How a template that wants arguments as text prints them when they are data.
_PYTHON_DICT = "{'marked': "


def _combinations(always: list[Rewrite], messages: list[Message]) -> Iterator[list[Rewrite]]:
    base = _rewritten(messages, always)
    useful = [rewrite for rewrite in _REWRITES if rewrite is _alternating or rewrite(base) != base]
    for count in range(len(useful) + 1):
        yield from ([*always, *rewrites] for rewrites in itertools.combinations(useful, count))


def _rewritten(messages: list[Message], rewrites: Sequence[Rewrite]) -> list[Message]:
    # A plain call keeps its arguments as they were written.
    if {calls_as_text, _AS_TEXT}.isdisjoint(rewrites):
        messages = _AS_DATA(messages)
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _marked(messages: list[Message]) -> tuple[list[Message], dict[str, int]]:
    """The copy, and for each of its marks the message that holds it."""
    marks: dict[str, int] = {}

    def mark(index: int) -> str:
        marks[text := f"8641{len(marks):06}"] = index  # Digits survive any filter of case.
        return text

    def marked_arguments(index: int, arguments: object) -> object:
        return {"marked": mark(index)} if isinstance(_as_data(arguments), Mapping) else mark(index)

    copies: list[Message] = []
    for index, message in enumerate(messages):
        (copy,) = _with_arguments(functools.partial(marked_arguments, index))([message])
        content = mark(index) if copy["content"].strip() else ""
        if copy["role"] == "tool":  # A template that has no place for their pictures then fails.
            content += "".join(pictures.MARK.findall(copy["content"]))
        copies.append({**copy, "content": content})
    return copies, marks
