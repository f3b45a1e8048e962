"""A turn of a model that has learnt first calls alone. Its calls are checked before they go out.

It cannot say that it is done, and repeats a call instead. Nor can it wait for an id that another
call has yet to give, and makes one up.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping

from ...engine.protocol import Policy
from ...results import Completion, ToolCall
from ...results.calls import CallStart
from .answers import answer
from .calls import ToolTurn

_ID = re.compile(r"(?i:(^|[_ -])id)$|[a-z]I[dD]$")
# Below this probability of a call, its arguments need a word from the chat.
_SURE = 0.9


def _arguments(call: ToolCall) -> Mapping[str, object]:
    """A call that was cut short has none to check."""
    return {} if call.completion.truncated else call.arguments


class SingleTurn(ToolTurn):
    def run(self) -> Policy[Completion]:
        ctx, (context, lead) = self._ctx, self._call_prefix()
        assert ctx.prompt.to_answer is not None
        opening, calls = lead + self._format.opening, []
        self._probability = 0.0
        if self._tools:
            ctx.encoder.check_fits("the prompt with a call", self._max_length(context, opening))
            probability = yield from self._probability_of_call(context, lead)
            is_calling = self._sample_bool(probability, "call")
            calls = (yield from self._useful_calls(context, opening)) if is_calling else []
            if probability < _SURE and not any(map(self._draws_on_chat, calls)):
                calls = []
            self._probability = probability if calls or not is_calling else 0.0

        self._calls = calls if ctx.options.parallel_tool_calls else calls[:1]
        if not calls:
            ctx.encoder.check_fits("the prompt", len(ctx.prompt.to_answer.tokens))
            answering = dataclasses.replace(ctx, prompt=ctx.prompt.to_answer)
            completion = yield from answer(answering, self._language)
            usage = dataclasses.replace(completion.usage, prompt_tokens=len(ctx.prompt.tokens))
            return self._result(dataclasses.replace(completion, usage=usage))
        for call in self._calls:
            self._send(CallStart(call.id, call.name), *call.completion.tokens, call)
        reason = self._calls[-1].completion.finish_reason
        return self._result(dataclasses.replace(self._without_text(), finish_reason=reason))

    def _useful_calls(self, context: list[int], opening: str) -> Policy[list[ToolCall]]:
        """If the first lacks an id, the next best tool may find that from what the chat has."""
        written = yield from self._draft(context, opening)
        useful = [it for it in written if not (self._is_repeat(it) or self._invents_id(it))]
        if useful or len(self._tools) == 1 or not (written and self._invents_id(written[0])):
            return useful
        del self._tools[written[0].name]
        first = (yield from self._draft(context, opening))[:1]
        fresh = (call for call in first if _arguments(call) and not self._is_repeat(call))
        return [call for call in fresh if self._are_given(call.arguments.values())]

    def _draft(self, context: list[int], opening: str) -> Policy[list[ToolCall]]:
        """The whole list, as a new call may follow one that is dropped."""
        options = dataclasses.replace(self._ctx.options, parallel_tool_calls=True)
        turn = ToolTurn(dataclasses.replace(self._ctx, streams=False, options=options), None)
        turn._tools = self._tools
        yield from turn._write_calls(context, opening, len(context))
        return turn._calls

    def _is_repeat(self, call: ToolCall) -> bool:
        made = [(step.name, step.arguments) for step in self._ctx.prompt.steps]
        return not call.completion.truncated and (call.name, call.arguments) in made

    def _invents_id(self, call: ToolCall) -> bool:
        ids = [it for name, it in _arguments(call).items() if _ID.search(name)]
        return not self._are_given(it for it in ids if isinstance(it, str | int))

    def _draws_on_chat(self, call: ToolCall) -> bool:
        """Asked who wrote a play, the model may look up the weather in London."""
        values = _arguments(call).values()
        words = [word for it in values if isinstance(it, str) for word in re.findall(r"\w+", it)]
        chat = (self._ctx.prompt.text or "").casefold()
        return not words or any(word.casefold() in chat for word in words)

    def _are_given(self, values: Iterable[object]) -> bool:
        """By the messages or the tools' descriptions."""
        patterns = (rf"(?<!\w){re.escape(str(value))}(?!\w)" for value in values)
        return all(re.search(each, self._ctx.prompt.text or "", re.IGNORECASE) for each in patterns)
