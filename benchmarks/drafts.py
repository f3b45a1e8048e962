"""What drafts save, what they cost where they are of no use, and that they change no result.

python benchmarks/drafts.py records [--model NAME] [--draft-model NAME] [--count N]
python benchmarks/drafts.py twins
python benchmarks/drafts.py unguessable [--model NAME] [--repeats N]
python benchmarks/drafts.py sweep [ARCHITECTURE ...]
"""

import argparse
import contextlib
import copy
import functools
import io
import multiprocessing
import os
import pkgutil
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

if {"twins", "sweep"} & {*sys.argv}:
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

import harness
import llguidance.hf
import mlx.core as mx
import mlx_lm.models
import numpy as np
import tiny
from llguidance import LLMatcher
from mlx_lm.generate import speculative_generate_step
from outlines.types import Regex
from pydantic import BaseModel, Field

import outlines_mlx
from outlines_mlx.engine import device

TOLERANCE = 1e-3
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MESSAGES = [
    "My parcel came late and the lamp in it was broken.",
    "I was charged twice for my subscription this month.",
    "The app logs me out whenever I open the settings.",
    "Your courier left the box in the rain.",
]
INSTRUCTION = "As JSON, give a one-sentence summary of this complaint and a one-sentence reply: "


class Reply(BaseModel):
    summary: str
    reply: str


class BoundedReply(BaseModel):
    """A random network would end its sentences at once, or never."""

    summary: str = Field(min_length=60, max_length=80)
    reply: str = Field(min_length=60, max_length=80)
    urgent: bool


def changed(model, work, **settings):
    """`work` under other arguments of `load`, without a second copy of the model."""

    def run():
        with mock.patch.multiple(model._engine, **settings):
            return work()

    return run


class RewindingMask:
    """A logits processor for mlx-lm's speculation, which goes back over what it has drafted."""

    def __init__(self, fresh):
        self.matchers = {(): fresh}

    def __call__(self, tokens, logits):
        output = tuple(tokens.tolist()[1:])
        if output not in self.matchers:
            self.matchers[output] = self.matchers[output[:-1]].deep_copy()
            self.matchers[output].consume_token(output[-1])
        bits = np.frombuffer(self.matchers[output].compute_bitmask(), np.uint8)
        legal = np.unpackbits(bits, count=logits.shape[-1], bitorder="little").view(bool)
        return mx.where(mx.array(legal), logits, -mx.inf)


def with_mlx_lm(model, prompts):
    """A function of the draft's length, which writes a `Reply` to each prompt."""
    ends, tokenizer = sorted(model.end_token_ids), model.mlx_tokenizer
    width = model._engine.profile.logit_width
    vocabulary = llguidance.hf.from_tokenizer(tokenizer._tokenizer, width, ends)
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    schema = Reply.model_json_schema() | {"additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=style)
    fresh = LLMatcher(vocabulary, grammar, log_level=0)
    networks = model.model, model._engine.draft_model.engine.network.module

    def write(prompt, length):
        steps = speculative_generate_step(
            mx.array(tiny.chat_tokens(model, prompt)),
            *networks,
            num_draft_tokens=length,
            logits_processors=[RewindingMask(fresh)],
        )
        tokens = []
        for token, _, _ in steps:
            if token in ends:
                break
            tokens.append(token)
        return tokenizer.decode(tokens)

    return lambda length: [write(prompt, length) for prompt in prompts]


def records(arguments):
    model = outlines_mlx.load(arguments.model or LARGE_MODEL, draft_model=arguments.draft_model)
    prompts = [INSTRUCTION + message for message in MESSAGES[: arguments.count]]

    def ours():
        return [model.complete(prompt, Reply).text for prompt in prompts]

    sides = {"ours, drafted": ours, "ours, no draft model": changed(model, ours, draft_model=None)}
    theirs = with_mlx_lm(model, prompts)
    for length in arguments.lengths:
        sides[f"mlx-lm, drafts of {length}"] = functools.partial(theirs, length)
    harness.print_header("side", "seconds", "passes", "positions", "texts")
    for name, work in sides.items():
        run = harness.measure_once(model, work)
        harness.print_row(name, f"{run.seconds:.1f}", run.passes, run.positions, run.result)


def twins(_):
    harness.print_header("network", "draft_tokens", "temperature", "chosen tokens", "passes")
    for name in ("qwen3_5", "gemma3_text"):
        tokenizer = tiny.byte_tokenizer()
        network = tiny.network(name, len(tokenizer))
        for length, temperature in [(8, 0), (8, 1), (None, 0)]:
            model = outlines_mlx.from_mlxlm(
                network, tokenizer, draft_model=network, draft_tokens=length
            )
            result = model.complete(MESSAGES[0], BoundedReply, temperature=temperature, seed=0)
            chosen = sum(not token.forced for token in result.tokens)
            harness.print_row(name, length, temperature, chosen, result.usage.forward_passes)


def unguessable(arguments):
    """A sampled story, with prompt lookup alone, and with a draft model of random weights."""
    network, tokenizer = mlx_lm.load(arguments.model or harness.DEFAULT_MODEL)
    if mx.default_device() == mx.cpu:
        network.set_dtype(mx.float32)
    width = network(mx.array([[5]])).shape[-1]
    useless = tiny.network("llama", width, hidden_size=128, head_dim=32, num_hidden_layers=4)
    model = outlines_mlx.from_mlxlm(network, tokenizer, draft_model=useless)
    endless = dict.fromkeys(model.end_token_ids, -np.inf)

    def story():
        options = {"max_tokens": 96, "temperature": 1, "seed": 0, "logit_bias": endless}
        return model.complete("Write a story about a lighthouse.", **options).text

    sides = {
        "no drafts": changed(model, story, draft_tokens=0),
        "prompt lookup": changed(model, story, draft_model=None),
        "and a useless draft model": story,
    }
    # Each run meets the draft model anew, and has to find out that it is useless.
    setups = [None, None, model._engine.draft_model.hit_rates.clear]
    runs = harness.compare(model, sides.values(), arguments.repeats, setups)
    harness.print_header("side", "speed", "seconds", "passes", "positions")
    for name, run in zip(sides, runs, strict=True):
        assert run.result == runs[0].result
        speed = f"{runs[0].seconds / run.seconds:.2f}x"
        harness.print_row(name, speed, f"{run.seconds:.1f}", run.passes, run.positions)


def nudged(weight):
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    return weight + 0.01 * mx.random.normal(weight.shape)


def examine(name):
    """The verdict on one architecture, drafted by a twin that is sometimes wrong."""
    import architectures  # It turns compiling off, which no timing should do.

    network = None
    unbuildable = contextlib.suppress(AttributeError, ImportError, SystemExit)
    with unbuildable, contextlib.redirect_stdout(io.StringIO()):
        network = architectures.build(name)
    if network is None or not architectures.agrees_with_itself(network):
        return None
    twin = copy.deepcopy(network).apply(nudged)
    model = outlines_mlx.from_mlxlm(
        network, tiny.byte_tokenizer(), draft_model=twin, draft_tokens=3
    )
    if not model.fast_paths.rewinding:
        return "cannot step back, so there are no drafts"

    def write():
        prompts = [list(range(30, 42)), [9, 8]]
        greedy = model.complete(prompts[0], Regex(r"[a-z]{5} and \d{5}"))
        return [greedy, *model.complete_batch(prompts, max_tokens=10, temperature=1, seed=0)]

    drafted, plain = write(), changed(model, write, draft_tokens=0)()
    if device.failures:
        return "WRONG: a pass failed"
    for got, want in zip(drafted, plain, strict=True):
        if [token.id for token in got.tokens] != [token.id for token in want.tokens]:
            return "WRONG tokens"
        pairs = zip(got.tokens, want.tokens, strict=True)
        if any(abs(a.logprob - b.logprob) > TOLERANCE for a, b in pairs):
            return "WRONG log-probabilities"
    passes = [sum(each.usage.forward_passes for each in side) for side in (drafted, plain)]
    return "equal, in fewer passes" if passes[0] < passes[1] else "equal, but no guess was right"


def sweep(arguments):
    # A process each: sizes that an architecture was never meant for can crash MLX.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "architectures", "outlines_mlx.loading"])
    groups = defaultdict(list)
    for name in arguments.names or [m.name for m in pkgutil.iter_modules(mlx_lm.models.__path__)]:
        with ProcessPoolExecutor(1, context) as pool:
            try:
                verdict = pool.submit(examine, name).result()
            except Exception as failure:
                verdict = f"WRONG: {failure!r:.120}"
        if verdict:
            groups[verdict].append(name)
            print(name, verdict, file=sys.stderr, flush=True)
    harness.print_header("with drafts and without", "count", "architectures")
    for verdict, names in groups.items():
        harness.print_row(verdict, len(names), ", ".join(names))
    sys.exit(any(verdict.startswith("WRONG") for verdict in groups))


def main():
    parts = {each.__name__: each for each in (records, twins, unguessable, sweep)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model")
    parser.add_argument("--draft-model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=len(MESSAGES), help="of records")
    parser.add_argument("--lengths", type=int, nargs="*", default=[2, 4], help="mlx-lm's drafts")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.describe_machine() + "\n")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
