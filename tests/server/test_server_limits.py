"""Every route keeps within the limits, and no request holds up another."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from serving import error_in, served

from outlines_mlx.policies import rank
from outlines_mlx.server import limits
from outlines_mlx.server.backend import Backend

ENDLESS = {"prompt": "a", "stream": True, "max_tokens": 10_000_000}
# Enough to be ranked in long steps.
CHOICES = [f"{'a' * 200}{number}" for number in range(101)]


@pytest.fixture
def toy():
    model = tiny.toy({"*": {"a": 0.9}})
    model.batch_bytes = 1 << 60
    return model


@contextlib.contextmanager
def held_up(monkeypatch, owner, name, request):
    """Send `request`, and keep it within the function `name` for the length of the block."""
    has_begun, may_go_on, function = threading.Event(), threading.Event(), getattr(owner, name)

    def slow(*arguments):
        monkeypatch.setattr(owner, name, function)
        has_begun.set()
        assert may_go_on.wait(20)
        return function(*arguments)

    monkeypatch.setattr(owner, name, slow)
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(request)
        try:
            assert has_begun.wait(20)
            yield
        finally:
            may_go_on.set()
        assert response.result().status_code == 200


@contextlib.contextmanager
def streaming(client, **body):
    with client.http.stream("POST", **client.request(**ENDLESS | body)) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        yield lines


def test_large_bodies_share_a_limit_that_small_ones_are_not_under(toy, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 500)
    monkeypatch.setattr(limits, "QUEUED_LARGE_BYTES", 1500)
    large = {"prompt": "a" * 1000}
    routes = ["/tokenize", "/detokenize", "/v1/responses", "/v1/decisions", "/v1/completions"]
    with served(toy, queue_size=2) as client:
        post = client.http.post
        with held_up(monkeypatch, Backend, "tokenize", lambda: post("/tokenize", json=large)):
            for route in routes:
                assert error_in(post(route, json=large), 429)["code"] == "queue_full"
            assert post("/tokenize", json={"prompt": "a"}).status_code == 200
            assert "choices" in error_in(client.post(prompt="a", n=2), 429)["message"]
        client.wait_for(queued_choices=0)
        assert post("/tokenize", json=large).json()["count"] == 1000


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "7" * 2000, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 0},
        {"logprobs": True, "top_logprobs": 20, "n": 128},
        {"prompt": ["a"] * 256, "guided_choice": [f"{n:040}" for n in range(1000)]},
    ],
)
def test_one_request_may_ask_for_only_so_many_logprobs(client, body):
    error = client.refusal(**body)
    assert error["code"] == "too_many_logprobs" and "limit of 1,048,576" in error["message"]


def test_so_may_all_together(toy, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_SCORES", 1_500_000)
    many, thresholds = {"logprobs": 0, "max_tokens": 1_000_000}, gc.get_threshold()
    with served(toy) as client:
        with streaming(client, **many):
            assert "log-probabilities" in error_in(client.post(prompt="a", **many), 429)["message"]
            assert client.choice(prompt="a", logprobs=1, max_tokens=1)["text"] == "a"
            assert gc.get_threshold() > thresholds
        client.wait_for(queued_choices=0)
    assert gc.get_threshold() == thresholds


def test_many_choices_are_tokenised_beside_other_requests(toy, monkeypatch):
    body = {"prompt": "a", "guided_choice": CHOICES}
    with served(toy) as client, held_up(monkeypatch, rank, "join", lambda: client.post(**body)):
        assert client.choice(prompt="a", max_tokens=2)["text"] == "aa"


def test_a_request_that_fills_the_batch_makes_way_and_loses_nothing(toy):
    toy.max_batch_size = 4
    with served(toy) as client, streaming(client, n=8):
        assert client.post(prompt="a", guided_choice=CHOICES).status_code == 200
        assert client.choice(prompt="a", max_tokens=2)["text"] == "aa"

    crowded = tiny.model()
    crowded.max_batch_size = 2
    body = {"prompt": "hello", "n": 3, "temperature": 1, "seed": 1, "max_tokens": 40}
    with served(crowded) as client, ThreadPoolExecutor(1) as pool:
        alone, disturbed = client.ask(**body), pool.submit(client.ask, **body)
        while not disturbed.done():
            client.ask(prompt="a", max_tokens=1)
    assert disturbed.result()["choices"] == alone["choices"]


def test_the_server_and_asyncio_calls_have_one_worker(toy):
    with served(toy) as client, streaming(client, n=2):
        assert len(toy._worker) == 2
