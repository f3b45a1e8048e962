"""Typed questions for `Model.decide`, and the wording of the prompt that asks them."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from . import limits, pictures
from .errors import ConstraintError, PromptError
from .results.decision import Kind, plain

__all__ = ["Choice", "Predicate", "Score", "Tags", "Wording"]

# Text, JSON data, or a chat.
Input = object
# A list, an Enum, or a mapping from value to description.
OptionsLike = Iterable[Any] | Mapping[Any, str | None] | type[enum.Enum]
Examples = Iterable[tuple[Input, Any]]


class Question:
    """`options` maps each value to its description, which may be empty."""

    kind: ClassVar[Kind]

    def __init__(self, text: str, options: OptionsLike, *, examples: Examples = ()) -> None:
        if not isinstance(text, str) or not text.strip():
            raise ConstraintError(f"a question needs a text, not {text!r:.60}")
        self.text = text.strip()
        self.options = _described(options)
        if len(self.options) < (1 if self.kind == "tags" else 2):
            raise ConstraintError(f"too few options: {list(self.options)!r:.60}")
        self.examples = tuple(map(self._example, examples))

    def _example(self, example: object) -> tuple[str, Any]:
        if not (isinstance(example, list | tuple) and len(example) == 2):
            raise ConstraintError(f"an example is a pair (input, value), not {example!r:.60}")
        if pictures.MARK.search(text := input_text(example[0])):
            raise ConstraintError(
                "an example cannot have a picture; use model.fit to learn from them"
            )
        return text, self._value(example[1])

    def _value(self, given: object) -> Any:
        for value in self.options:
            if plain(value) == plain(given):
                return value
        raise ConstraintError(f"the example's value {given!r:.60} is not among the options")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        options = self.options if any(self.options.values()) else list(self.options)
        examples = f", examples={list(self.examples)!r}" if self.examples else ""
        return f"{type(self).__name__}({self.text!r}, {options!r}{examples})"


class Choice(Question):
    """Which one of the options? Their order makes no difference."""

    kind = "choice"


class Score(Question):
    """Which level of a scale? The levels go from lowest to highest."""

    kind = "score"

    def __init__(self, text: str, levels: OptionsLike, *, examples: Examples = ()) -> None:
        if isinstance(levels, set | frozenset):
            raise ConstraintError("levels have an order, so they cannot be a set")
        super().__init__(text, levels, examples=examples)


class Predicate(Question):
    """Yes or no? `descriptions` may say what counts as `True`, and what as `False`."""

    kind = "predicate"

    def __init__(
        self, text: str, descriptions: Mapping[bool, str] | None = None, *, examples: Examples = ()
    ) -> None:
        given = {} if descriptions is None else descriptions
        if not (isinstance(given, Mapping) and all(isinstance(key, bool) for key in given)):
            raise ConstraintError(f"a predicate describes True and False, not {given!r:.60}")
        super().__init__(text, {True: "", False: ""} | dict(given), examples=examples)


class Tags(Question):
    """Which of the tags apply? Each is judged alone. An example's value is a list of tags."""

    kind = "tags"

    def __init__(self, text: str, tags: OptionsLike, *, examples: Examples = ()) -> None:
        super().__init__(text, tags, examples=examples)

    def _value(self, given: object) -> list[Any]:
        if not isinstance(given, list | tuple | set | frozenset):
            raise ConstraintError(f"the value of an example is a list of tags, not {given!r:.60}")
        values = [Question._value(self, each) for each in given]
        return [tag for tag in self.options if tag in values]


@dataclasses.dataclass(frozen=True)
class Wording:
    """The words around an input and a question. Each text must keep its default's placeholders.

    The user's message is `input`, any `examples`, and the question. With the question first it is
    the question, each `example`, `input`, and the question in brief. `answer` begins the reply.
    """

    system: str = ""
    input: str = "Text: {input}\n\n"
    examples: str = "Examples, for other texts:\n\n{examples}Now for the first text. "
    example: str = "Text: {input}\nAnswer: {answer}\n\n"
    choice: str = "{question}\nOptions: {options}"
    open: str = "{question}"
    score: str = "{question}\nFrom lowest to highest: {options}"
    predicate: str = "{question} Yes or no?"
    tag: str = '{question}\nDoes "{tag}" apply? Yes or no?'
    answer: str = 'The answer is "'
    yes: str = "yes"
    no: str = "no"
    # Whether what the model answers about an empty input is taken out of every answer.
    content_free_prior: bool = True
    # Whether a long question stands before a short input. By default only in our own words, since
    # others may speak of "the text above".
    question_first: bool | None = None
    # Whether a choice leaves out of its scores the descriptions, and ends of names that add little.
    abridged: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not isinstance(text := getattr(self, field.name), type(field.default)):
                if field.default is None and isinstance(text, bool):
                    continue
                kind = "text" if isinstance(field.default, str) else "True or False"
                raise ValueError(f"the wording's {field.name} must be {kind}, not {text!r:.60}")
            wanted = _placeholders(str(field.default))
            if wanted and _placeholders(str(text)) != wanted:
                names = " and ".join(f"{{{name}}}" for name in sorted(wanted))
                raise ValueError(
                    f"the wording's {field.name} must have just the placeholders {names}"
                )
        if len({self.yes.strip().lower(), self.no.strip().lower(), ""}) < 3:
            raise ValueError("the wording's yes and no must be two different words")


def settled(wording: Wording) -> Wording:
    """With `question_first` stated, as it is used and stored."""
    if wording.question_first is not None:
        return wording
    around = ("input", "examples", "choice", "open", "score", "predicate", "tag")
    are_ours = all(getattr(wording, name) == getattr(Wording, name) for name in around)
    return dataclasses.replace(wording, question_first=are_ours)


def check_questions(questions: object) -> dict[str, Question]:
    if not isinstance(questions, Mapping) or not questions:
        raise ConstraintError(
            f"questions must be a dict from names to questions, not {questions!r:.60}"
        )
    limits.QUESTIONS.check(len(questions))
    for name, question in questions.items():
        if not isinstance(name, str):
            raise ConstraintError(f"the name of a question must be text, not {name!r:.60}")
        if not isinstance(question, Question):
            raise ConstraintError(
                f"{name!r} must be a Choice, Predicate, Score or Tags of outlines_mlx.questions, "
                f"not {question!r:.60}"
            )
    return dict(questions)


def input_text(given: Input) -> str:
    """An input as the model is shown it. A chat is quoted: it is what the questions are about."""
    if type(given).__module__.startswith("outlines."):
        given = getattr(given, "messages", given)
    if illustrated := _with_pictures(given):
        return illustrated
    if isinstance(given, list | tuple) and given and all(map(_is_plain_message, given)):
        text = "".join(f"\n{message['role']}: {message['content']}" for message in given)
    elif isinstance(given, str):
        text = given
    elif (
        given is None
        or isinstance(given, bytes)
        or (isinstance(given, float) and math.isnan(given))
    ):
        raise PromptError(f"an input is text, JSON data or a chat, not {given!r:.60}")
    else:
        text = _as_json(given)
    if not text.strip() or (text in ("[]", "{}") and not isinstance(given, str)):
        raise PromptError("the input is empty")
    return text


def _with_pictures(given: Any) -> str | None:
    """None unless it is a picture, a list of texts and pictures, or a chat that has some."""
    if not isinstance(given, list | tuple):
        return pictures.joined([given], []) if pictures.has_picture(given) else None
    parts = list(given)
    if all(isinstance(it, Mapping) and it.keys() == {"role", "content"} for it in parts):
        messages, parts = parts, []
        for each in messages:
            content = each["content"]
            parts += [f"\n{each['role']}: ", *(content if isinstance(content, list) else [content])]
    if not pictures.has_picture(parts):
        return None
    if (text := pictures.joined(parts, [])) is None:
        raise PromptError("beside pictures, an input holds only texts")
    return text


def label_of(value: Any) -> str:
    """What the model calls an option."""
    if isinstance(value, enum.Enum) and not isinstance(value.value, str):
        return value.name.lower().replace("_", " ")
    value = plain(value)
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _as_json(data: object) -> str:
    from pydantic_core import to_jsonable_python  # Slow to import, and most inputs are text.

    try:
        return json.dumps(to_jsonable_python(data), ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise PromptError(f"an input is text, JSON data or a chat: {error}") from None


def _is_plain_message(item: object) -> bool:
    """Any other message, such as a tool call, is shown as JSON so that nothing of it is lost."""
    if not (isinstance(item, Mapping) and item.keys() == {"role", "content"}):
        return False
    return all(isinstance(each, str) for each in item.values())


def _described(options: Any) -> dict[Any, str]:
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise ConstraintError(f"options are a list, an Enum or a dict, not {options!r:.60}")
    if isinstance(options, set | frozenset):
        options = sorted(options, key=str)
    pairs: Sequence[tuple[Any, Any]] = list(
        options.items() if isinstance(options, Mapping) else ((each, None) for each in options)
    )
    limits.OPTIONS.check(len(pairs))
    described: dict[Any, str] = {}
    for value, description in pairs:
        value = value.item() if getattr(value, "ndim", None) == 0 else value  # From NumPy.
        data = plain(value)
        if not isinstance(data, str | int | float) or data in (math.inf, -math.inf) or data != data:
            raise ConstraintError(
                f"an option must be text, a number or a boolean, not {value!r:.60}"
            )
        if not label_of(value):
            raise ConstraintError("an option is empty")
        if value in described:
            raise ConstraintError(f"duplicate option {value!r:.60}")
        if not isinstance(description, str | None):
            raise ConstraintError(
                f"the description of {value!r:.60} must be text, not {description!r:.60}"
            )
        described[value] = (description or "").strip()
    return described


def _placeholders(text: str) -> set[str]:
    try:
        return {name for _, name, _, _ in string.Formatter().parse(text) if name is not None}
    except ValueError:  # A lone brace.
        return set()


def question_to_dict(question: Question) -> dict[str, Any]:
    options = [
        # The model knows an Enum's member by its name, unless its value is text.
        {"value": plain(value), "description": about}
        | ({"name": value.name} if isinstance(value, enum.Enum) else {})
        for value, about in question.options.items()
    ]
    examples = plain(question.examples)
    return {"kind": question.kind, "text": question.text, "options": options, "examples": examples}
