"""The server under load, on loopback.

throughput: the same requests from one client and from eight. Target: at least twice as fast.
batch:      32 JSON requests at once, against `complete_batch`. Target: 80% of its speed.
overload:   requests that are as large as they may be, to a tiny network under a cap on memory.
            Target: no 5xx, and `/health` within a second throughout.
endurance:  mixed requests to a tiny network, bad ones and dropped streams among them.
            Target: no 5xx, no job left behind, and flat memory.
"""

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import threading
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
WARM_UP = 1600
# Growth that counts as flat. Resident memory also holds what malloc keeps free for each thread.
FLAT_RESIDENT, FLAT_ALLOCATIONS = 0.05, 0.005
ROUNDS = 5
MEMORY_CAP = 4 << 30
BATCH = 32
FAILURES = (b'data: {"error"', b"event: error")
TICKET = {
    "type": "object",
    "properties": {
        "team": {"enum": ["billing", "shipping", "returns"]},
        "urgent": {"type": "boolean"},
        "summary": {"type": "string", "maxLength": 40},
    },
    "required": ["team", "urgent", "summary"],
}
WORDS = ["the", "quick", "brown", "fox", "over", "lazy", "dog", "red", "blue", "test", "tiny", "a"]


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


def post_at_once(url, requests):
    """In a process of its own, as clients are. Returns the seconds, and the replies."""
    with connect(url) as http, ThreadPoolExecutor(len(requests)) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda it: http.post(it[0], json=it[1]).json(), requests))
        return time.perf_counter() - start, replies


def batch(name, repeats):
    model = outlines_mlx.load(name)
    prompts = [
        f"Ticket {number}: my order of {TOPICS[number % len(TOPICS)]} is late. Sum it up as JSON."
        for number in range(BATCH)
    ]
    format = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": TICKET}}
    text = {"format": {"type": "json_schema", "name": "ticket", "schema": TICKET}}
    # Each route's requests, and where its reply has the text.
    routes = {
        "chat": (
            [chat(each, temperature=0, response_format=format) for each in prompts],
            lambda reply: reply["choices"][0]["message"]["content"],
        ),
        "responses": (
            [("/v1/responses", {"input": it, "temperature": 0, "text": text}) for it in prompts],
            lambda reply: reply["output"][0]["content"][0]["text"],
        ),
    }
    model.complete("Warming up.", TICKET)
    ratios = []
    with (
        Server(model, port=0, log_level="error").in_background() as url,
        multiprocessing.get_context("spawn").Pool(1) as clients,
    ):
        clients.apply(post_at_once, (url, [chat("Warming up.", max_tokens=1)]))
        for route, (requests, text_of) in routes.items():
            library, server = [], []
            for _ in range(repeats):
                model.prefix_cache.clear()
                start = time.perf_counter()
                results = model.complete_batch(prompts, TICKET)
                library.append(time.perf_counter() - start)
                model.prefix_cache.clear()
                seconds, replies = clients.apply(post_at_once, (url, requests))
                server.append(seconds)
            same = sum(text_of(a) == b.text for a, b in zip(replies, results, strict=True))
            ours, theirs = statistics.median(server), statistics.median(library)
            ratios.append(theirs / ours)
            print(
                f"{route}: {ours:.1f} s, the library {theirs:.1f} s: {ratios[-1]:.0%} of its "
                f"speed; {same} of {BATCH} texts the same"
            )
    return min(ratios) >= 0.8


def overloads():
    """By name, the requests to send at once. Each may be refused, but none may fail."""
    chance = random.Random(0)

    def words(count):
        return " ".join(chance.choices(WORDS, k=count))

    text = words(1_000_000)[: limits.BODY_BYTES - 100]
    echo = {"prompt": words(600)[:2100], "echo": True, "logprobs": 20, "max_tokens": 1}
    # Digits are tokens of their own here, so that a prompt has as many tokens as characters.
    digits = echo | {"prompt": "7" * 1900}
    most = limits.SCORES_PER_REQUEST // (1901 * 21)
    choices = {"choice": [words(150) for _ in range(5000)]}
    keys = {f"key{n}": {"enum": [n, words(3)], "description": words(8)} for n in range(150)}
    tools = [
        {"type": "function", "name": f"f{n}", "parameters": {"title": f"f{n}", "properties": keys}}
        for n in range(128)
    ]
    options = [{"value": f"{number} {words(1)}"} for number in range(250)]
    asked = [{"type": "choice", "instructions": f"{n}?", "choices": options} for n in range(40)]
    return {
        "ten of 4 MB to /tokenize": [("/tokenize", {"prompt": text})] * 10,
        "ten of 4 MB to /detokenize": [("/detokenize", {"tokens": [7] * 2_000_000})] * 10,
        "ten of 4 MB to /v1/responses": [("/v1/responses", {"input": text})] * 10,
        "echo with 20 alternatives, 128 times": [("/v1/completions", echo | {"n": 128})],
        "four of the largest echoes": [("/v1/completions", digits | {"n": most})] * 4,
        "the largest echo, streamed": [("/v1/completions", digits | {"n": most, "stream": True})],
        "5,000 choices of 150 words": [chat("Pick.", structured_outputs=choices)],
        "128 tools of 150 parameters": [("/v1/responses", {"input": "Go.", "tools": tools})],
        "1,000 documents": [("/v1/rerank", {"query": "fox", "documents": [words(100)] * 1000})],
        "10,000 options of questions": [("/v1/decisions", {"input": "Hi.", "questions": asked})],
    }


def watch(url, request, is_over):
    """The longest wait for `request`, sent again and again, and the statuses that it got."""
    waits, statuses = [], set()
    with connect(url) as http:
        while not waits or not is_over.wait(0.2):
            start = time.perf_counter()
            statuses.add(request(http).status_code)
            waits.append(time.perf_counter() - start)
    return max(waits), statuses


def overload():
    def status(path, data):
        headers = {"content-type": "application/json"}
        with http.stream("POST", path, content=data, headers=headers) as response:
            has_failed = any(mark in part for part in response.iter_raw() for mark in FAILURES)
            return 500 if has_failed else response.status_code

    path, body = chat("Hello.", max_tokens=4)
    probes = [lambda http: http.get("/health"), lambda http: http.post(path, json=body)]
    is_met = True
    print("| requests | statuses | seconds | longest /health | longest small request | peak MB |")
    with tiny_server(MEMORY_CAP) as (url, report), connect(url) as http:
        for name, requests in overloads().items():
            encoded = [(path, json.dumps(it, separators=(",", ":"))) for path, it in requests]
            is_over, start = threading.Event(), time.perf_counter()
            with ThreadPoolExecutor(len(probes) + len(requests)) as pool:
                watchers = [pool.submit(watch, url, probe, is_over) for probe in probes]
                try:
                    found = collections.Counter(pool.map(lambda it: status(*it), encoded))
                finally:
                    is_over.set()
            (health, of_health), (small, of_small) = (each.result() for each in watchers)
            is_met &= max(found) < 500 and of_health == of_small == {200} and health < 1
            statuses = ", ".join(f"{count} x {code}" for code, count in sorted(found.items()))
            figures = f"{time.perf_counter() - start:.1f} | {health:.2f} | {small:.2f}"
            print(f"| {name} | {statuses} | {figures} | {report()[-1]:.0f} |", flush=True)
    return is_met


def mixed_request(number):
    """The status to expect, a path and a body. No prompt or constraint comes twice."""
    text = f"Request {number}: the quick brown fox jumps over the lazy dog."
    short = {"max_tokens": 6, "seed": number}
    schema = {"properties": {f"k{number}": {"type": "boolean"}}, "required": [f"k{number}"]}
    tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in "ab"]
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    asked = {"input": text, "max_output_tokens": 6, "top_logprobs": 2}
    said = {"messages": [{"role": "user", "content": text}], "max_tokens": 6}
    own = [{"name": "a", "input_schema": schema}]
    grammar = {"type": "grammar", "syntax": "regex", "definition": f"[a-z]+{number}"}
    custom = {
        "tools": [{"type": "custom", "name": "a", "format": grammar}],
        "max_output_tokens": 30,
    }
    kinds = [
        (
            200,
            "/v1/messages",
            said | {"tools": own, "tool_choice": {"type": "any"}, "max_tokens": 30},
        ),
        (200, "/v1/messages", said | {"stream": True}),
        ("dropped", "/v1/messages", said | {"stream": True, "max_tokens": 1500}),
        (400, "/v1/messages", said | {"thinking": {"type": "enabled", "budget_tokens": 4}}),
        (200, "/v1/messages/count_tokens", said | {"tools": own}),
        (200, "/v1/rerank", {"query": text, "documents": [text, f"A dog, {number}.", ""]}),
        (200, "/tokenize", said | {"tools": tools}),
        (200, "/v1/responses", asked | custom | {"tool_choice": "required"}),
        (404, "/v1/embeddings", {"input": text}),
        (200, "/v1/responses", asked | {"tools": flat, "tool_choice": "required", "stream": True}),
        (200, "/v1/responses", asked | {"text": {"format": {"type": "json_object"}}}),
        (200, *chat(text, **short, tools=tools)),
        (200, "/tokenize", {"prompt": text}),
        (400, "/v1/responses", asked | {"previous_response_id": "resp_1"}),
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
            failed_midway = any(mark in response.read() for mark in FAILURES)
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
    http.get("/metrics").raise_for_status()
    for _ in range(200):
        health = http.get("/health").json()
        if not health["jobs"] and not health["queued_choices"]:
            return True
        time.sleep(0.05)
    return False


def serve_tiny(pipe, cap):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with Server(tiny.model(), port=0, log_level="error").in_background() as url:
        pipe.send(url)
        while pipe.recv():
            pools = mx.get_active_memory() / 1e6, mx.get_cache_memory() / 1e6
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
            pipe.send((resident_megabytes(), *pools, sys.getallocatedblocks(), peak))


@contextlib.contextmanager
def tiny_server(cap=None):
    """Its URL, and a function for its memory. It has its own process, to be measured alone."""

    def report():
        pipe.send(True)
        return pipe.recv()

    pipe, other_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    server = spawn.Process(target=serve_tiny, args=[other_end, cap], daemon=True)
    server.start()
    other_end.close()
    yield pipe.recv(), report
    pipe.send(False)
    server.join()


def endurance(requests, warm_up):
    outcomes, readings, idle = collections.Counter(), [], []
    with tiny_server() as (url, report), connect(url) as http, ThreadPoolExecutor(CLIENTS) as pool:
        print("requests  resident MB  MLX arrays MB  MLX buffer pool MB  Python allocations")
        stops = [warm_up + part * requests // ROUNDS for part in range(ROUNDS + 1)]
        for numbers in map(range, [0, *stops], stops):
            outcomes.update(pool.map(lambda number: outcome(http, number), numbers))
            idle.append(is_idle(http))
            readings.append(report()[:-1])
            print("{:8} {:12.1f} {:14.1f} {:19.1f} {:19,}".format(numbers.stop, *readings[-1]))
    for (expected, found), count in outcomes.most_common():
        print(f"{count:5} x {found}" + ("" if found == expected else f", but expected {expected}"))
    resident, *_, allocations = (b / a - 1 for a, b in zip(readings[0], readings[-1], strict=True))
    print(f"over the last {requests:,}: resident {resident:+.1%}, allocations {allocations:+.2%}")
    print(f"no job left behind: {all(idle)}")
    is_flat = resident < FLAT_RESIDENT and allocations < FLAT_ALLOCATIONS
    return is_flat and all(idle) and all(expected == found for expected, found in outcomes)


def connect(url):
    return httpx.Client(base_url=url, timeout=1800, trust_env=False)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["throughput", "batch", "overload", "endurance"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="in each reply, for throughput")
    parser.add_argument("--requests", type=int, default=1000, help="for endurance, after warm-up")
    parser.add_argument("--warm-up", type=int, default=WARM_UP, help="requests, for endurance")
    parser.add_argument("--repeats", type=int, default=3, help="for batch")
    arguments = parser.parse_args()
    parts = {
        "overload": overload,
        "endurance": lambda: endurance(arguments.requests, arguments.warm_up),
        "throughput": lambda: throughput(arguments.model, arguments.tokens),
        "batch": lambda: batch(arguments.model, arguments.repeats),
    }
    met = {name: run() for name, run in parts.items() if arguments.only in (None, name)}
    for name, is_met in met.items():
        print(f"{name}: target {'met' if is_met else 'MISSED'}")
    return not all(met.values())


if __name__ == "__main__":
    sys.exit(main())
