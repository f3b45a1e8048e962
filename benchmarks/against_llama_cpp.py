"""Our defaults beside llama.cpp's server, on the same weights and as many threads.

    python benchmarks/against_llama_cpp.py [--model NAME] [--only WORD] [--repeats N]

It needs `llama-server` on the PATH, the package `gguf`, and a model of the SmolLM2 family, which
it converts. The server gets the prompt's token ids, a slot for each row, and a grammar without
optional whitespace, which saves it a fifth of the tokens of its own JSON mode. In a batch, every
slot already holds what the prompts share. Both sides list five alternatives, and use all
cores, or OPENBLAS_NUM_THREADS of them.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import harness
import httpx
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from speed import TICKET, TICKETS, Ticket

import outlines_mlx

GRAMMAR = r"""
root ::= "{\"customer_name\": \"" [^"\\\x00-\x1f]{0,24} "\", \"product_category\": \"" (
  category ) "\", \"urgency_level\": \"" urgency "\", \"wants_refund\": " ( "true" | "false"
  ) ", \"order_number\": " ( "0" | [1-9] [0-9]{0,4} ) "}"
category ::= "billing" | "shipping" | "hardware" | "software"
urgency ::= "low" | "medium" | "high"
"""
THREADS = int(os.environ.get("OPENBLAS_NUM_THREADS", os.cpu_count()))
STORY, STORY_TOKENS = "Write a long story about a lighthouse.", 64
PRECISIONS = {"float32": gguf.GGMLQuantizationType.F32, "8 bits": gguf.GGMLQuantizationType.Q8_0}


def write_gguf(model, path, precision):
    config, tokenizer = model.model.args, model.mlx_tokenizer
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)

    ids = range(len(tokenizer.get_vocab()))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    added = set(tokenizer.added_tokens_decoder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds[token in added] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, array in tree_flatten(model.model.parameters()):
        weight = np.array(array.astype(mx.float32))
        if count := heads.get(name.split(".")[-2]):  # Its rope pairs neighbours, not halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2)
            weight = weight.reshape(array.shape)
        kind = precision if weight.ndim == 2 else PRECISIONS["float32"]
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "-m", path, "--port", port, "--threads", THREADS]
    command += ["--parallel", len(TICKETS), "--ctx-size", 256 * len(TICKETS), "--cache-ram", 0]
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            while not _is_ready(client):
                if process.poll() is not None:
                    sys.exit(f"llama-server ended with status {process.returncode}")
                time.sleep(0.2)
            yield client
    finally:
        process.kill()
        process.wait()


def _is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success


def rows(model, client):
    """Each work: our way, theirs, and what prepares their slots."""
    encode = functools.partial(model.render, tokenize=True)
    prompts = [encode(text) for text in TICKETS]

    def post(prompt, slot=0, **fields):
        body = {"prompt": prompt, "id_slot": slot, "temperature": 0, "n_probs": 5, **fields}
        return client.post("/completion", json=body).raise_for_status().json()["content"]

    def ticket(prompt, slot=0, **fields):
        return Ticket.model_validate_json(post(prompt, slot, grammar=GRAMMAR, **fields))

    def tickets():
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ticket, prompts, range(len(prompts))))

    def share():
        length = next(at for at, ids in enumerate(zip(*prompts, strict=False)) if len({*ids}) > 1)
        for slot in range(len(prompts)):
            post(prompts[0][:length], slot, n_predict=1)

    never_end = dict.fromkeys(model.end_token_ids, float("-inf"))
    story = {"max_tokens": STORY_TOKENS, "top_logprobs": 5, "logit_bias": never_end}
    yield (
        "the ticket",
        lambda: model.complete(TICKET, Ticket, top_logprobs=5),
        lambda: ticket(encode(TICKET), cache_prompt=False),
        None,
    )
    yield (
        "16 tickets",
        lambda: model.complete_batch(TICKETS, Ticket, top_logprobs=5),
        tickets,
        share,
    )
    yield (
        f"{STORY_TOKENS} free tokens",
        lambda: model.complete(STORY, **story),
        lambda: post(encode(STORY), n_predict=STORY_TOKENS, ignore_eos=True, cache_prompt=False),
        None,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="only the rows with this in their name")
    args = parser.parse_args()
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on the PATH")
    model = outlines_mlx.load(args.model)
    model.complete(TICKET, Ticket)  # Compile the constraint and the kernels.
    print(f"{harness.describe_machine()}; {args.model}; {THREADS} threads\n")
    harness.print_header("work", "llama.cpp in", "speed-up", "seconds, ours / theirs")
    for name, precision in PRECISIONS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, path := Path(folder) / "model.gguf", precision)
            with llama_server(path) as client:
                for work, ours, theirs, setup in rows(model, client):
                    if args.only in work:
                        runs = harness.compare(model, [ours, theirs], args.repeats, [None, setup])
                        seconds = [run.seconds for run in runs]
                        ratio = f"{seconds[1] / seconds[0]:.2f}x"
                        harness.print_row(work, name, ratio, "{:.2f} / {:.2f}".format(*seconds))


if __name__ == "__main__":
    main()
