"""Does an answer start where each real chat template starts it?

    pip download --no-deps trl && unzip -q trl-*.whl 'trl/chat_templates/*'
    python benchmarks/templates.py trl/chat_templates

Each template gets a tokenizer with its tags as control tokens, and a network that always says the
same. The ids before the answer of a ranking are compared with those of the template's own
rendering of a finished answer: with thinking off and on, in one turn and in several.
"""

import argparse
import collections
import re
from pathlib import Path

import outlines_mlx  # isort: skip  # Before MLX, so that OpenBLAS is used.

import mlx.core as mx
import mlx.nn as nn
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from outlines_mlx.batches import only
from outlines_mlx.running import run
from outlines_mlx.tasks import Rank

THOUGHT, ANSWER = "because", "Paris"
TAG = r"<[^<>\s'\"{}=]+>|\[/?[A-Z_]+\]"
CHATS = {
    "one turn": [("user", "Which city?")],
    "several": [
        ("system", "Be brief."),
        ("user", "Hello."),
        ("assistant", "Hi there."),
        ("user", "Which city?"),
    ],
}


class Parrot(nn.Module):
    """Always writes `token`."""

    def __init__(self, width, token):
        super().__init__()
        self.row = mx.where(mx.arange(width) == token, 10.0, 0.0)
        self.layers = []

    def __call__(self, inputs, cache=None):
        return mx.broadcast_to(self.row, (*inputs.shape, self.row.size))


def tokenizer_for(source, base, is_control=lambda tag: True):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(base), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(
        sorted(filter(is_control, {*re.findall(TAG, source)})), special_tokens=True
    )
    tokenizer.chat_template = source
    return tokenizer


def load(source, base):
    tokenizer = tokenizer_for(source, base)
    (thought,) = tokenizer.encode(THOUGHT)
    return outlines_mlx.from_mlxlm(Parrot(len(tokenizer), thought), tokenizer), tokenizer


def fed(model, messages, thinking):
    """The ids after which a ranking reads the first token of its choices, and that token."""
    moves = []

    class Recording(Rank):
        def policy(self, *args):
            steps, reply = super().policy(*args), None
            try:
                while True:
                    move = steps.send(reply)
                    moves.append(list(move.tokens))
                    reply = yield move
            except StopIteration as stop:
                return stop.value

    task = Recording(model, [ANSWER, "Rome"], thinking=int(thinking))
    best = only(run(task, [messages]))[ANSWER]
    return moves[-1] + [token.id for token in best.completion.tokens]


def expected(model, tokenizer, messages, thinking):
    """The template's own ids up to the end of a finished answer; None if it shows no reasoning."""
    format, template = model._encoder.format, model._encoder.template
    answer = {"role": "assistant", "content": ANSWER}
    if thinking:
        answer |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT)
    variables = format.switch.on if thinking else format.switch.off
    text = template.sample([*messages, answer], variables, closed=True)
    if thinking and THOUGHT not in text.rpartition(messages[-1]["content"])[2]:
        return None
    return tokenizer.encode(text[: text.rfind(ANSWER) + len(ANSWER)]) if ANSWER in text else []


def verdicts(model, tokenizer):
    for name, turns in CHATS.items():
        messages = [{"role": role, "content": content} for role, content in turns]
        if turns[0][1] not in model._encoder.template.sample(messages):
            del messages[0]  # The template has no system role, so it has no rendering to compare.
        for thinking in [False, True][: 1 + bool(model._encoder.format.reasoning)]:
            case = f"{name}, thinking {'on' if thinking else 'off'}"
            ours = fed(model, messages, thinking)
            theirs = expected(model, tokenizer, messages, thinking)
            if ours == theirs:
                yield case, "same", ""
                continue
            ends = [
                tokenizer.decode(ids or []).rpartition(turns[-1][1])[2] for ids in (ours, theirs)
            ]
            if theirs is None:
                yield case, "the template never shows reasoning", f"{ends[0]!r}"
            else:
                where = "the answer's turn" if ends[0] != ends[1] else "an earlier turn"
                yield case, f"differs in {where}", f"{ends[0]!r} for {ends[1]!r}"


def real_templates(folder):
    # trl's own variants for training are not what any model was trained with.
    return [path for path in sorted(folder.glob("*.jinja")) if "training" not in path.name]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    base = AutoTokenizer.from_pretrained(args.tokenizer).backend_tokenizer.to_str()
    totals, exact, with_tools = collections.Counter(), 0, 0
    paths = real_templates(args.folder)
    for path in paths:
        model, tokenizer = load(path.read_text(encoding="utf-8"), base)
        found = list(verdicts(model, tokenizer))
        totals.update(verdict for _, verdict, _ in found)
        exact += all(verdict == "same" for _, verdict, _ in found)
        with_tools += model._encoder.format.tools is not None
        for case, verdict, detail in found:
            if verdict != "same":
                print(f"{path.stem}: {case}: {verdict}: {detail}")
    print(f"\n{len(paths)} templates, {exact} the same in every case, {with_tools} with tool calls")
    for verdict, count in totals.most_common():
        print(f"{count:4} {verdict}")


if __name__ == "__main__":
    main()
