"""The server under load, on loopback.

throughput: the same requests from one client and from eight. Target: at least twice as fast.
endurance:  mixed requests to a tiny network, bad ones and dropped streams among them.
            Target: no 5xx, no job left behind, and flat memory.
"""

import argparse
import collections
import gc
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import outlines_mlx  # isort: skip  # Before MLX, so that OpenBLAS is used.

import httpx
import mlx.core as mx

from outlines_mlx.server import Server, limits

CLIENTS = 8
TOPICS = ["rivers", "bread", "chess", "comets", "violins", "deserts", "bees", "glass"]
# Memory is first read after this many requests, which fill the caches and MLX's pool of buffers.
WARM_UP = 400
# Growth that counts as flat. Resident memory also holds what malloc keeps free for each thread.
FLAT_RESIDENT, FLAT_ALLOCATIONS = 0.05, 0.005
ROUNDS = 5


def chat(text, **fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields}


def throughput(name, tokens):
    model = outlines_mlx.load(name)

    def written(topic):
        path, body = chat(f"Write a long essay on {topic}.", max_tokens=tokens, temperature=0)
        reply = http.post(path, json=body | {"logprobs": True}).raise_for_status()
        return reply.json()["usage"]["completion_tokens"]

    rates = {}
    with Server(model, port=0, log_level="error").in_background() as url, connect(url) as http:
        written("warming up")
        for clients in (1, CLIENTS):
            model.prefix_cache.clear()
            with ThreadPoolExecutor(clients) as pool:
                start = time.perf_counter()
                total = sum(pool.map(written, TOPICS))
                rates[clients] = total / (time.perf_counter() - start)
            print(f"{clients} at a time: {total} tokens at {rates[clients]:.1f} per second")
    ratio = rates[CLIENTS] / rates[1]
    print(f"throughput on {name}: {ratio:.2f}x")
    return ratio >= 2


def mixed_request(number):
    """The status to expect, a path and a body. No prompt or constraint comes twice."""
    text = f"Request {number}: the quick brown fox jumps over the lazy dog."
    short = {"max_tokens": 6, "seed": number}
    schema = {"properties": {f"k{number}": {"type": "boolean"}}, "required": [f"k{number}"]}
    tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in "ab"]
    kinds = [
        (200, *chat(text, **short, logprobs=True, top_logprobs=5, n=2)),
        (200, *chat(text, **short, stream=True, logprobs=True, frequency_penalty=0.5)),
        (200, *chat(text, structured_outputs={"choice": ["red", "blue", str(number)]})),
        (200, *chat(text, **short, structured_outputs={"json": schema})),
        (200, *chat(text, **short, tools=tools, tool_choice="required")),
        (
            200,
            "/v1/completions",
            {"prompt": [text, [11, 12]], "echo": True, "logprobs": 1, **short},
        ),
        ("dropped", *chat(text, stream=True, n=2, max_tokens=1500)),
        ("dropped", *chat(text, n=2, max_tokens=1500, logit_bias={"70": 100})),
        (400, *chat(text, structured_outputs={"regex": f"({number}"})),
        (400, *chat(text, top_logprobs=99)),
        (400, "/v1/completions", {"prompt": text * 200}),
    ]
    if number % 100 == 99:
        return 413, *chat("x" * limits.BODY_BYTES)
    return kinds[number % len(kinds)]


def outcome(http, number):
    expected, path, body = mixed_request(number)
    is_impatient = expected == "dropped" and not body.get("stream")
    try:
        with http.stream("POST", path, json=body, timeout=0.05 if is_impatient else 60) as response:
            if expected == "dropped" and response.status_code == 200:
                next(response.iter_lines())
                return expected, "dropped"
            failed_midway = b'data: {"error"' in response.read()
            return expected, 500 if failed_midway else response.status_code
    except httpx.TimeoutException:
        return expected, "dropped" if is_impatient else "timed out"


def resident_megabytes():
    gc.collect()
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024 / 1e6


def is_idle(http):
    for _ in range(200):
        health = http.get("/health").json()
        if not health["jobs"] and not health["queued_choices"]:
            return True
        time.sleep(0.05)
    return False


def serve_tiny(pipe):
    """A process of its own, so that the clients' memory is not counted. Reports when asked."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    with Server(tiny.model(), port=0, log_level="error").in_background() as url:
        pipe.send(url)
        while pipe.recv():
            pools = mx.get_active_memory() / 1e6, mx.get_cache_memory() / 1e6
            pipe.send((resident_megabytes(), *pools, sys.getallocatedblocks()))


def endurance(requests):
    pipe, other_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    server = spawn.Process(target=serve_tiny, args=[other_end], daemon=True)
    server.start()
    other_end.close()
    outcomes, readings, idle = collections.Counter(), [], []
    with connect(pipe.recv()) as http, ThreadPoolExecutor(CLIENTS) as pool:
        print("requests  resident MB  MLX arrays MB  MLX buffer pool MB  Python allocations")
        stops = [WARM_UP + part * requests // ROUNDS for part in range(ROUNDS + 1)]
        for numbers in map(range, [0, *stops], stops):
            outcomes.update(pool.map(lambda number: outcome(http, number), numbers))
            idle.append(is_idle(http))
            pipe.send(True)
            readings.append(pipe.recv())
            print("{:8} {:12.1f} {:14.1f} {:19.1f} {:19,}".format(numbers.stop, *readings[-1]))
    pipe.send(False)
    server.join()
    for (expected, found), count in outcomes.most_common():
        print(f"{count:5} x {found}" + ("" if found == expected else f", but expected {expected}"))
    resident, *_, allocations = (b / a - 1 for a, b in zip(readings[0], readings[-1], strict=True))
    print(f"over the last {requests:,}: resident {resident:+.1%}, allocations {allocations:+.2%}")
    print(f"no job left behind: {all(idle)}")
    is_flat = resident < FLAT_RESIDENT and allocations < FLAT_ALLOCATIONS
    return is_flat and all(idle) and all(expected == found for expected, found in outcomes)


def connect(url):
    return httpx.Client(base_url=url, timeout=300, trust_env=False)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["throughput", "endurance"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="in each reply, for throughput")
    parser.add_argument("--requests", type=int, default=1000, help="for endurance, after warm-up")
    arguments = parser.parse_args()
    met = {}
    if arguments.only != "throughput":
        met["endurance"] = endurance(arguments.requests)
    if arguments.only != "endurance":
        met["throughput"] = throughput(arguments.model, arguments.tokens)
    for name, is_met in met.items():
        print(f"{name}: target {'met' if is_met else 'MISSED'}")
    return not all(met.values())


if __name__ == "__main__":
    sys.exit(main())
