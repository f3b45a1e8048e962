"""What the arguments of a call need beyond JSON: their text as JSON, and their fields found."""

from collections.abc import Callable

from ...constraints.constraint import Grammar, State
from ...constraints.transcriber import Transcriber
from ...results import Token
from ...results.json_spans import Span
from ...tokens.speller import Speller, placed
from .field_options import FieldFinder, json_continuations, list_values


class ArgumentSpeller(Speller):
    """Gives each token the JSON that it stands for as its text. Markup may have none."""

    def __init__(self, transcriber: Transcriber, skip: int) -> None:
        super().__init__(skip=skip)
        self._transcriber = transcriber
        self._ends = [0]  # Of the tokens, in the model's own text.
        self._settled = self._json_length = 0

    @property
    def overshoot(self) -> str:
        """What the last token has after the end of the arguments."""
        return self._transcriber.text[len(self._transcriber.pieces) :]

    def add(self, token: Token) -> None:
        super().add(token)
        transcriber, ends, tokens = self._transcriber, self._ends, self.tokens
        transcriber.feed(tokens[-1].text)
        ends.append(len(transcriber.text))
        tokens[-1] = placed(token, "", self._json_length)
        while (index := self._settled) < len(tokens) and (
            transcriber.is_done or ends[index + 1] <= len(transcriber.pieces)
        ):
            text = "".join(transcriber.pieces[ends[index] : ends[index + 1]])
            tokens[index] = placed(tokens[index], text, self._json_length)
            self._settled, self._json_length = index + 1, self._json_length + len(text)

    @property
    def settled(self) -> int:
        return self._settled


class ArgumentFinder(FieldFinder):
    """For arguments that are no JSON object."""

    def __init__(self, grammar: Grammar, transcriber: Transcriber) -> None:
        super().__init__(grammar)
        self._transcriber = transcriber

    def lookahead(self) -> Callable[[bytes], bool]:
        return lambda written: False  # A transcriber is a running generator, which has no copy.

    def _value_at_end(self, text: str) -> Span | None:
        transcriber = self._transcriber
        transcriber.feed(text[len(transcriber.text) :])
        span = self._scanner.scan("".join(transcriber.pieces))
        return span and span._replace(start=transcriber.value_start)

    def _values(self, state: State, begun: bytes) -> dict[bytes, str] | None:
        def first_value(data: bytes) -> tuple[bytes, str] | None:
            text = data.decode(errors="ignore")
            found = self._transcriber.preview(text)
            return found and (text[: found[1]].encode(), found[0])

        return list_values(state, begun, first_value)

    def _null(self, state: State) -> dict[bytes, str]:
        return {}  # It has several spellings, and a string may start as one of them does.

    def _continuations(self, state: State) -> list[bytes]:
        syntax = self._transcriber.syntax
        if self._transcriber.argument is None or not syntax.members:
            return json_continuations(state)
        last = syntax.members.last
        texts = [syntax.members.between, last, *(last + each[:1] for each in syntax.sequels)]
        return [data for text in texts if all(map(state.fork().advance, data := text.encode()))]
