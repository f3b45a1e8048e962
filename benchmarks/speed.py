"""The speed table: each kind of work beside the best way to do it without this library.

python benchmarks/speed.py [--model NAME] [--dtype bfloat16] [--labels FILE] [--only WORD]
"""

import argparse
import functools
import importlib.util
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import harness
import mlx.core as mx
import outlines
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from pydantic import BaseModel, Field

import outlines_mlx


class Ticket(BaseModel):
    customer_name: str = Field(max_length=24)
    product_category: Literal["billing", "shipping", "hardware", "software"]
    urgency_level: Literal["low", "medium", "high"]
    wants_refund: bool
    order_number: int = Field(ge=0, le=99999)


TICKET = (
    "Extract a support ticket as JSON: Hi, I'm Dana Reyes. Order 48213 arrived with a cracked "
    "screen and I want my money back today."
)
NAMES = ["Ana Silva", "Tom Becker", "Mei Lin", "Omar Haddad"]
COMPLAINTS = [
    "Order {} never arrived. Where is it?",
    "I was charged twice for order {}, please refund one payment as soon as you can.",
    "The app from order {} crashes at start. No hurry.",
    "The fan in the laptop from order {} rattles, and I need it for work tomorrow.",
]
TICKETS = [
    f"Extract a support ticket as JSON: This is {name}. {complaint.format(1009 + 5741 * index)}"
    for index, (name, complaint) in enumerate(itertools.product(NAMES, COMPLAINTS))
]
QUESTION = (
    "A bank customer wrote: My new card has not come yet.\nName the topic in a few lowercase words."
)
SENTENCE = "The harbour was quiet that morning, and the ferry left with only a few passengers. "


def stand_in_labels():
    things = ["card", "transfer", "refund", "payment", "account", "pin", "cash", "cheque", "loan"]
    things += ["statement", "fee"]
    states = [
        "",
        "pending {}",
        "declined {}",
        "{} not received",
        "cancel {}",
        "{} limit",
        "wrong {}",
    ]
    return [(state or "{}").format(thing) for thing in things for state in states]


def log_softmax(logits):
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


class Suite:
    def __init__(self, model, labels):
        self.model, self.network, self.tokenizer = model, model.model, model.mlx_tokenizer
        self.labels = labels
        harness.let_stock_outlines_run_without_metal()
        self.stock = outlines.Generator(outlines.from_mlxlm(self.network, self.tokenizer), Ticket)

    def tokens(self, prompt):
        if not self.model.has_chat_template:
            return self.tokenizer.encode(prompt)
        message = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(message, add_generation_prompt=True)

    def ticket(self, **options):
        return self.model.complete(TICKET, Ticket, top_logprobs=5, **options)

    def one_pass_over_the_ticket(self):
        tokens = self.tokens(TICKET) + [token.id for token in self.ticket().tokens]
        return lambda: mx.eval(self.network(mx.array([tokens])))

    def labels_in_one_padded_batch(self):
        """After copies of the prompt's cache, with the end token counted as it is on our side."""
        cache = make_prompt_cache(self.network)
        prompt = self.tokens(QUESTION)
        self.network(mx.array([prompt[:-1]]), cache=cache)
        first = log_softmax(self.network(mx.array([prompt[-1:]]), cache=cache)[0, -1])
        paths = [self.tokenizer.encode(each, add_special_tokens=False) for each in self.labels]
        width, end = max(map(len, paths)), self.tokenizer.eos_token_id
        rows = mx.array([path + [end] * (width + 1 - len(path)) for path in paths])
        copies = [layer.merge([layer] * len(paths)) for layer in cache]
        hidden = self.network.model(rows[:, :-1], cache=copies)
        # The output layer sees no padding.
        owners = mx.array([row for row, path in enumerate(paths) for _ in path])
        places = mx.array([place for path in paths for place in range(len(path))])
        head = getattr(self.network, "lm_head", None) or self.network.model.embed_tokens.as_linear
        logprobs = log_softmax(head(hidden[owners, places]))
        picked = logprobs[mx.arange(len(owners)), rows[owners, places + 1]]
        return self.labels[first[rows[:, 0]].at[owners].add(picked).argmax().item()]

    def choices_after_a_prefix(self, cache_bytes):
        prefix = self.tokenizer.decode(self.tokenizer.encode(SENTENCE * 40)[:500])
        prompts = [f"{prefix}\nDid {count} people board?" for count in range(20)]

        def work():
            before, self.model.prefix_cache.max_bytes = (
                self.model.prefix_cache.max_bytes,
                cache_bytes,
            )
            answers = [self.model(prompt, Literal["yes", "no"]) for prompt in prompts]
            self.model.prefix_cache.max_bytes = before
            return answers

        return work

    def free_tokens(self):
        prompt = self.tokens("Write a long story about a lighthouse.")
        never_end = dict.fromkeys(self.model.end_token_ids, float("-inf"))

        def ours():
            return self.model.complete(prompt, max_tokens=64, top_logprobs=5, logit_bias=never_end)

        return ours, lambda: list(generate_step(mx.array(prompt), self.network, max_tokens=64))

    def scoring(self):
        words = (SENTENCE * 9).split()
        texts = [" ".join(words[index : index + 4 + index * 37 % 80]) for index in range(32)]

        def one_pass_each():
            for text in texts:
                tokens = mx.array(self.tokenizer.encode(text))
                logprobs = log_softmax(self.network(tokens[None, :-1])[0])
                logprobs[mx.arange(len(tokens) - 1), tokens[1:]].tolist()

        return lambda: self.model.score_batch(texts), one_pass_each

    def rows(self):
        """The work, what it is compared with, and a function that prepares the two sides."""
        model, labels, count = self.model, self.labels, len(self.labels)
        stock_ticket = (self.ticket, lambda: self.stock(TICKET))
        yield "the ticket, top-5 log-probs", "stock Outlines", lambda: stock_ticket
        yield (
            "the ticket",
            "one pass over prompt and answer",
            lambda: (self.ticket, self.one_pass_over_the_ticket()),
        )
        yield (
            "the ticket",
            "ours, one pass a token",
            lambda: (self.ticket, lambda: self.ticket(fast_forward=False)),
        )
        yield (
            "the ticket",
            "ours without ranked fields",
            lambda: (self.ticket, lambda: self.ticket(rank_fields=False)),
        )
        yield (
            "16 different tickets",
            "stock Outlines, one at a time",
            lambda: (
                lambda: model.complete_batch(TICKETS, Ticket, top_logprobs=5),
                lambda: [self.stock(each) for each in TICKETS],
            ),
        )
        padded = self.labels_in_one_padded_batch
        yield (
            f"all {count} labels",
            "one padded batch",
            lambda: (lambda: model.rank(QUESTION, labels), padded),
        )
        yield (
            f"the best of {count} labels",
            "one padded batch",
            lambda: (lambda: model.rank(QUESTION, labels, k=1), padded),
        )
        yield (
            "20 choices after a 500-token prefix",
            "no prefix cache",
            lambda: (
                self.choices_after_a_prefix(model.prefix_cache.max_bytes),
                self.choices_after_a_prefix(0),
            ),
        )
        yield "64 free tokens, top-5 log-probs", "mlx-lm's generate_step", self.free_tokens
        yield "scoring 32 texts", "one full pass each", self.scoring


@functools.cache
def pytorch_generator(name):
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return outlines.Generator(outlines.from_transformers(network, tokenizer), Ticket)


def write_with_pytorch(name):
    return pytorch_generator(name)(TICKET, max_new_tokens=256, do_sample=False)


def pytorch_ticket(name):
    """In a process without our OpenBLAS, which would displace PyTorch's faster BLAS."""
    os.environ["OUTLINES_MLX_NO_OPENBLAS"] = "1"
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(write_with_pytorch, name).result()
    return lambda: process.submit(write_with_pytorch, name).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--dtype", help="float32, float16 or bfloat16; as `load` by default")
    parser.add_argument("--labels", type=Path, help="one a line; 77 made-up ones by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="only the rows with this in their name")
    arguments = parser.parse_args()

    model = outlines_mlx.load(arguments.model, dtype=arguments.dtype)
    labels = arguments.labels.read_text().splitlines() if arguments.labels else stand_in_labels()
    suite = Suite(model, labels)
    suite.ticket(), suite.stock(TICKET)  # Compile both sides' constraints and kernels.
    rows = list(suite.rows())
    if importlib.util.find_spec("torch"):
        rows.append(
            (
                "the ticket",
                "Outlines on PyTorch",
                lambda: (suite.ticket, pytorch_ticket(arguments.model)),
            )
        )

    print(f"{harness.describe_machine()}; {arguments.model}; median of {arguments.repeats}")
    print("Each pair is ours / theirs. Passes, positions and memory count MLX alone.\n")
    harness.print_header("work", "against", "speed-up", "seconds", "passes", "positions", "peak MB")
    for work, against, prepare in rows:
        if arguments.only in f"{work} {against}":
            ours, theirs = harness.compare(model, prepare(), arguments.repeats)
            harness.print_row(
                work,
                against,
                f"{theirs.seconds / ours.seconds:.2f}x",
                f"{ours.seconds:.2f} / {theirs.seconds:.2f}",
                f"{ours.passes} / {theirs.passes}",
                f"{ours.positions} / {theirs.positions}",
                f"{ours.peak_mb:.0f} / {theirs.peak_mb:.0f}",
            )


if __name__ == "__main__":
    main()
