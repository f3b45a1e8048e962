"""Our engine beside mlx-lm's fastest ways, on the same weights in one process.

    python benchmarks/against_mlx_lm.py [NETWORK] [--only WORD] [--repeats N]

NETWORK is a checkpoint's name or folder, or one of these, with random weights:
  qwen3-4b, qwen3-4b-4bit   the shape of Qwen3-4B, in bfloat16 or 4 bits. For a GPU.
  stand-in                  36 layers of width 16. On a CPU it spends its time launching operations,
                            as a large network does on a fast GPU.
"""

import argparse
import functools
import itertools
import os
import sys

if "stand-in" in sys.argv:
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

import counters
import harness
import llguidance.hf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import tiny
from llguidance import LLMatcher
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler
from speed import COMPLAINTS, NAMES, SENTENCE, TICKET, Ticket
from transformers import AutoTokenizer

import outlines_mlx

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
STAND_IN = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8}
STAND_IN |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# BatchGenerator's rows at once, and how many of them are prefilled together.
BATCH_SIZES = [(32, 8), (64, 64), (128, 32), (128, 128)]
# They share their instruction, and part at the first word after it.
TICKETS = [
    f"Extract a support ticket as JSON: {1009 + 761 * index}, from {name}. "
    + complaint.format(1009 + 761 * index)
    for index, (_, name, complaint) in enumerate(itertools.product(range(8), NAMES, COMPLAINTS))
]


def load(name):
    if name not in ("stand-in", "qwen3-4b", "qwen3-4b-4bit"):
        return outlines_mlx.load(name)
    deep = {"num_hidden_layers": 36, "max_position_embeddings": 40960}
    if name == "stand-in":
        return tiny.model("qwen3", **STAND_IN, **deep)
    network = tiny.network("qwen3", 151936, **QWEN3_4B, **deep)
    network.set_dtype(mx.bfloat16)
    if name.endswith("4bit"):
        nn.quantize(network, group_size=64, bits=4)
    return outlines_mlx.from_mlxlm(network, AutoTokenizer.from_pretrained(harness.DEFAULT_MODEL))


class TicketMask:
    """A logits processor for one row of mlx-lm."""

    def __init__(self, fresh):
        self.matcher, self.has_begun = fresh.deep_copy(), False

    def __call__(self, tokens, logits):
        if self.has_begun:
            self.matcher.consume_token(tokens[-1].item())
        self.has_begun = True
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        legal = np.unpackbits(bits, count=logits.shape[-1], bitorder="little").view(bool)
        return mx.where(mx.array(legal), logits, -mx.inf)


class Suite:
    """Each kind of work gives our way, and mlx-lm's ways, of which the fastest is compared."""

    def __init__(self, model):
        self.model, self.network, self.tokenizer = model, model.model, model.mlx_tokenizer
        # mlx-lm is simply given no stop tokens. Ours has to pay for a bias.
        self.endless = {"logit_bias": dict.fromkeys(model.end_token_ids, float("-inf"))}

    def chat(self, text):
        return tiny.chat_tokens(self.model, text)

    def random_prompts(self, count, length):
        """They share no beginning, so that nothing can be reused."""
        size = self.tokenizer.vocab_size
        return np.random.default_rng(0).integers(size // 20, size, (count, length)).tolist()

    def step_by_step(self, prompt, count, **settings):
        ids = mx.array(prompt)
        return lambda: list(generate_step(ids, self.network, max_tokens=count, **settings))

    def batch(self, prompts, sizes, processor=None, **settings):
        generator = BatchGenerator(
            self.network, completion_batch_size=sizes[0], prefill_batch_size=sizes[1], **settings
        )
        processors = processor and [[processor()] for _ in prompts]
        outputs = {uid: [] for uid in generator.insert(prompts, logits_processors=processors)}
        while responses := generator.next_generated():
            for response in responses:
                outputs[response.uid].append(response.token)
        generator.close()
        return list(outputs.values())

    def free_tokens(self):
        prompt = self.chat("Write a long story about a lighthouse.")
        options = {"max_tokens": 128, "top_logprobs": 5, **self.endless}
        return lambda: self.model.complete(prompt, **options), {"": self.step_by_step(prompt, 128)}

    def prompts(self, **sampling):
        prompts = self.random_prompts(128, 32)
        sampler = make_sampler(sampling["temperature"], sampling["top_p"]) if sampling else None
        theirs = functools.partial(self.batch, prompts, max_tokens=32, sampler=sampler)
        return (
            lambda: self.model.complete_batch(prompts, max_tokens=32, **sampling, **self.endless),
            {f"{sizes[0]} rows": functools.partial(theirs, sizes) for sizes in BATCH_SIZES},
        )

    def tickets(self, texts):
        ends = sorted(self.model.end_token_ids)
        width = self.network(mx.array([[5]])).shape[-1]
        vocabulary = llguidance.hf.from_tokenizer(self.tokenizer._tokenizer, width, ends)
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        schema = Ticket.model_json_schema() | {"additionalProperties": False}
        fresh = LLMatcher(vocabulary, LLMatcher.grammar_from_json_schema(schema, overrides=style))
        settings = {"max_tokens": 1024, "stop_tokens": [[end] for end in ends]}

        def theirs(sizes):
            prompts = [self.chat(text) for text in texts]
            outputs = self.batch(prompts, sizes, lambda: TicketMask(fresh), **settings)
            return [Ticket.model_validate_json(self.tokenizer.decode(ids[:-1])) for ids in outputs]

        sizes = BATCH_SIZES if len(texts) > 1 else [(1, 1)]
        return (
            lambda: [
                each.value for each in self.model.complete_batch(texts, Ticket, top_logprobs=5)
            ],
            {f"{each[0]} rows": functools.partial(theirs, each) for each in sizes},
        )

    def long_prompt(self):
        length = min(8192, self.model.context_length - 1)
        (prompt,) = self.random_prompts(1, length)
        ways = {
            f"steps of {size}": self.step_by_step(prompt, 1, prefill_step_size=size)
            for size in (256, 512, 2048)
        }
        return lambda: self.model.complete(prompt, max_tokens=1), ways

    def choices(self):
        """Two labels of one token each, so that the last logits are all that either side needs."""
        rng = np.random.default_rng(0)
        words = SENTENCE.split()
        texts = [
            f"Review: {' '.join(rng.choice(words, rng.integers(5, 13)))}\nA for good, B for bad?"
            for _ in range(256)
        ]
        labels = mx.array([self.tokenizer.convert_tokens_to_ids(label) for label in "AB"])
        head = getattr(self.network, "lm_head", None) or self.network.model.embed_tokens.as_linear

        def theirs(size):
            prompts, scores = [self.chat(text) for text in texts], []
            for first in range(0, len(prompts), size):
                rows = prompts[first : first + size]
                width = max(map(len, rows))
                hidden = self.network.model(mx.array([r + [0] * (width - len(r)) for r in rows]))
                last = mx.array([len(row) - 1 for row in rows])
                logits = head(hidden[mx.arange(len(rows)), last]).astype(mx.float32)
                scores += (logits[:, labels] - mx.logsumexp(logits, -1, keepdims=True)).tolist()
            return scores

        ways = {f"{size} rows": functools.partial(theirs, size) for size in (64, 128, 256)}
        return lambda: self.model.rank_batch(texts, ["A", "B"], end=False), ways

    def rows(self):
        sampled = functools.partial(self.prompts, temperature=0.7, top_p=0.9)
        masked = "BatchGenerator with a mask"
        yield "128 free tokens, top-5", "generate_step", self.free_tokens
        yield "128 prompts, greedy", "BatchGenerator", self.prompts
        yield "128 prompts, sampled", "BatchGenerator", sampled
        yield "one ticket, top-5", masked, lambda: self.tickets([TICKET])
        yield "128 tickets, top-5", masked, lambda: self.tickets(TICKETS)
        yield "a prompt of 8,192 tokens", "generate_step", self.long_prompt
        yield "256 two-way choices", "padded passes", self.choices


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("network", nargs="?", default=harness.DEFAULT_MODEL)
    parser.add_argument("--only", default="", help="only the rows with this in their name")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--max-batch-size", type=int, help="ours, in place of the default")
    arguments = parser.parse_args()
    model = load(arguments.network)
    model.max_batch_size = arguments.max_batch_size

    print(f"{harness.describe_machine()}; {arguments.network}; median of {arguments.repeats}")
    print("Each pair is ours / theirs.\n")
    counted = "passes", "positions", "operations a pass", "cache MB copied", "peak MB"
    harness.print_header("work", "against", "speed-up", "seconds", *counted)
    for work, against, prepare in Suite(model).rows():
        if arguments.only not in work:
            continue
        ours, ways = prepare()
        best = min(ways, key=lambda way: _seconds(model, ways[way]) if len(ways) > 1 else 0)
        sides = ours, ways[best]
        counts = [counters.count(model, side) for side in sides]
        runs = harness.compare(model, sides, arguments.repeats)
        pairs = [
            [f"{run.seconds:.2f}", run.passes, run.positions, round(count.operations / run.passes),
             f"{count.copied / 1e6:.1f}", f"{run.peak_mb:.1f}"]
            for run, count in zip(runs, counts, strict=True)
        ]  # fmt: skip
        harness.print_row(
            work,
            f"{against}, {best}" if len(ways) > 1 else against,
            f"{runs[1].seconds / runs[0].seconds:.2f}x",
            *(f"{mine} / {other}" for mine, other in zip(*pairs, strict=True)),
        )


def _seconds(model, work):
    """A first run also builds kernels, which matters unless it is long."""
    first = harness.measure_once(model, work).seconds
    return first if first > 10 else min(first, harness.measure_once(model, work).seconds)


if __name__ == "__main__":
    main()
