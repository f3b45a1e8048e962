"""The likelihood of a given text."""

from ..engine.protocol import Move, Policy, Read
from ..results import Completion, Token
from ..text.speller import Speller
from ..text.vocabulary import Mask
from .task import Task


def score(
    task: Task, context: list[int], given: list[int], overlap: int, bos: list[int]
) -> Policy[Completion]:
    """Score `given` after `context`. Its first `overlap` bytes are not part of the text.

    A text longer than the context is read in windows that start `stride` tokens apart, each led by
    `bos`. A token is scored in the first window that holds it.
    """
    vocabulary, options = task.vocabulary, task.options
    tokens = context + given
    size = task.context_length or len(tokens) + 1
    stride = options.stride or max(1, size // 2)

    speller = Speller(skip=overlap)
    if not context:
        spelling = vocabulary.spellings[given[0]]
        speller.add(Token(given[0], spelling, "", 0, None, None, None, None, False, ()))

    def mask() -> Mask | None:
        return vocabulary.free_mask

    end = None
    done, last = max(len(context), 1), len(tokens) + bool(options.end)
    begin = 0
    while done < last:
        start = min(begin, done - 1)  # Even with no overlap, a token needs one before it.
        stop = min(start + size, last) if size > 1 else done + 1
        places = range(done, stop)
        window = tokens[start : stop - 1]
        if start and done - start > len(bos):
            window[: len(bos)] = bos
        reads = [
            Read(
                at - start,
                (),
                tokens[at : at + 1] or vocabulary.end_tokens,
                mask,
                options.top_logprobs,
            )
            for at in places
        ]
        for at, reading in zip(places, (yield Move(window, reads)) if reads else (), strict=True):
            if at < len(tokens):
                speller.add(task.describe(tokens[at], reading))
            else:
                end = task.describe_end(reading)
        done, begin = max(done, stop), start + stride
    return task.completion(speller, end)
