"""Requests share passes, and none can harm another."""

import contextlib
import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import pytest
import tiny
from serving import Client, error_in, schema_format, served, strict_json

from outlines_mlx.engine.scheduler import Scheduler
from outlines_mlx.server import serve

ENDLESS = {"prompt": "a", "max_tokens": 10_000_000}


class Passes:
    """Records a toy's forward passes."""

    def __init__(self, monkeypatch):
        self.model = tiny.toy({"*": {"a": 0.9}, "!": {"?": 0.9}})
        self.model.batch_bytes = 1 << 60
        self.sizes, self.threads = [], set()
        forward = tiny.Bigram.__call__

        def watched(network, inputs, cache=None):
            self.sizes.append(len(inputs))
            self.threads.add(threading.current_thread())
            return forward(network, inputs, cache)

        monkeypatch.setattr(tiny.Bigram, "__call__", watched)


@pytest.fixture
def passes(monkeypatch):
    return Passes(monkeypatch)


@contextlib.contextmanager
def endless_stream(client, **fields):
    with client.http.stream("POST", **client.request(stream=True, **ENDLESS, **fields)) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        yield lines


def test_concurrent_requests_share_passes_on_one_thread(passes):
    with served(passes.model) as client, contextlib.ExitStack() as stack:
        *_, last = [stack.enter_context(endless_stream(client)) for _ in range(8)]
        assert all('"text":"a"' in line for line in itertools.islice(last, 8) if line)
    assert max(passes.sizes) == 8
    assert len(passes.threads) == 1


def test_concurrent_requests_get_what_they_would_alone(client):
    kinds = [
        {},
        {"echo": True, "logprobs": 1},
        {"structured_outputs": {"choice": ["red", "New York"]}},
        {"structured_outputs": {"regex": "[a-z]{9}"}, "frequency_penalty": 1},
    ]
    bodies = [
        {"prompt": "hello " * (seed + 1), "seed": seed, "temperature": 1, "max_tokens": 10, **kind}
        for seed, kind in enumerate(kinds * 2)
    ]

    def text(body):
        return client.choice(**body)["text"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, bodies)) == list(map(text, bodies))


def test_a_client_that_leaves_frees_its_rows(passes):
    with served(passes.model) as client:
        with endless_stream(client, n=3):
            client.wait_for(jobs=3)
        client.wait_for(jobs=0, queued_choices=0)
        with pytest.raises(httpx.ReadTimeout):
            client.http.post(**client.request(**ENDLESS), timeout=0.2)
        client.wait_for(jobs=0, queued_choices=0)
        passes.sizes.clear()
        client.ask(prompt="a", max_tokens=4)
    assert passes.sizes == [1] * 4


def test_a_full_queue_refuses_at_once_and_recovers(passes):
    with served(passes.model, queue_size=4) as client:
        with endless_stream(client, n=3):
            response = client.post(prompt="a", n=2, max_tokens=1)
            assert error_in(response, 429)["code"] == "queue_full"
            assert response.headers["retry-after"] == "1"
            assert client.choice(prompt="a", max_tokens=1)["text"] == "a"
        client.wait_for(queued_choices=0)
        assert len(client.ask(prompt="a", n=4, max_tokens=1)["choices"]) == 4


def test_a_failure_touches_no_other_request(passes):
    network = passes.model.model
    (poisoned,) = passes.model.mlx_tokenizer.encode("?")
    network.table[poisoned] = mx.nan
    mx.eval(network.table)
    # No mask compares arrays, so this fails only once `[[], []]` has been generated.
    two_empty = {"items": {"type": "array", "maxItems": 0}, "minItems": 2, "maxItems": 2}
    unsatisfiable = schema_format({"type": "array", "uniqueItems": True, **two_empty})
    with served(passes.model) as client, endless_stream(client) as neighbour:
        assert "NaN" in error_in(client.post(prompt=["a", "?"]), 500)["message"]
        first, failure = client.chunks(prompt="!")
        assert (first["choices"][0]["text"], failure["error"]["type"]) == ("?", "server_error")
        assert (
            client.refusal(prompt="a", response_format=unsatisfiable)["code"] == "no_valid_output"
        )
        client.wait_for(jobs=1, queued_choices=1)
        events = [next(neighbour) for _ in range(40)]
    assert all('"text":"a"' in event for event in events if event)


def test_the_server_outlives_a_failure_of_the_engine(passes, monkeypatch):
    def fail_once(loop):
        monkeypatch.undo()
        raise MemoryError("no room")

    with served(passes.model) as client:
        monkeypatch.setattr(Scheduler, "step", fail_once)
        assert "no room" in error_in(client.post(prompt="a"), 500)["message"]
        assert client.choice(prompt="a", max_tokens=2)["text"] == "aa"


def test_an_interrupt_ends_requests_and_returns(passes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = set(threading.enumerate())

    def interrupt_a_stream():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            for _ in range(1000):
                with contextlib.suppress(httpx.ConnectError):
                    http.get("/health")
                    break
                time.sleep(0.01)
            with contextlib.ExitStack() as stack:
                try:
                    lines = stack.enter_context(endless_stream(Client(http)))
                finally:
                    signal.raise_signal(signal.SIGINT)
                return [line.removeprefix("data: ") for line in lines if line]

    with ThreadPoolExecutor(1) as pool:
        events = pool.submit(interrupt_a_stream)
        serve(passes.model, port=port, name="toy")
    *_, last, done = events.result()
    assert (strict_json(last)["error"]["code"], done) == ("shutting_down", "[DONE]")
    assert not [t for t in set(threading.enumerate()) - threads if "outlines" in t.name]
    socket.create_server(("127.0.0.1", port)).close()
