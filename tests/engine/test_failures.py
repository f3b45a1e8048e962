"""What is left after a failed pass, and after a thread has ended."""

import subprocess
import sys

import mlx.core as mx
import pytest
import tiny
from pytest import approx

import outlines_mlx
from outlines_mlx.engine import device, runner
from outlines_mlx.engine.jobs import OpenJob
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.scheduler import Scheduler

pytestmark = pytest.mark.fails_passes
PROMPT = list(range(30, 90))
FAULT = "[METAL] Command buffer execution failed: Caused GPU Timeout Error"


@pytest.fixture
def spoil(monkeypatch):
    """As on Metal: the next pass writes rubbish, and the next wait for the device raises, once."""
    forward, errors = Network.forward, []

    def spoiling(self, layout, cache, *rest):
        monkeypatch.setattr(Network, "forward", forward)
        logits = forward(self, layout, cache, *rest)
        for array in cache.arrays():
            array[:] = 1
        errors.append(RuntimeError(FAULT))
        return logits

    def arm(owner, name):
        wait = getattr(owner, name)

        def raising(*args):
            if errors:
                raise errors.pop()
            return wait(*args)

        monkeypatch.setattr(owner, name, raising)
        monkeypatch.setattr(Network, "forward", spoiling)

    return arm


def finish(scheduler, job):
    while not job.done:
        scheduler.step()
    return job.result


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_the_prefix_cache_keeps_nothing_of_a_failed_pass(architecture, spoil):
    model, prompts = tiny.model(architecture), [[*PROMPT, 5, 6], [*PROMPT, 7]]
    want = [model.complete(each, max_tokens=3).logprob for each in prompts]
    model.prefix_cache.clear()
    spoil(runner, "collect")
    got = model.complete_batch(prompts, max_tokens=3)
    assert [each.logprob for each in got] == approx(want, abs=1e-3)
    assert model.complete(prompts[0], max_tokens=3).logprob == approx(want[0], abs=1e-3)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_pass_whose_error_another_caller_got_is_not_used(is_cancelled, spoil):
    model = tiny.set_limits(tiny.model(), tokens=32)
    want = model.complete(PROMPT, max_tokens=3).logprob
    model.prefix_cache.clear()
    scheduler = Scheduler(model._engine)
    job = tiny.add_job(scheduler, model, PROMPT, max_tokens=3)
    scheduler.step()
    spoil(mx, "synchronize")
    scheduler.step()
    with pytest.raises(RuntimeError, match="Timeout"), device.locked():
        mx.synchronize()
    if is_cancelled:
        scheduler.cancel(job)
    else:
        assert finish(scheduler, job).logprob == approx(want, abs=1e-3)
    assert model.complete(PROMPT, max_tokens=3).logprob == approx(want, abs=1e-3)


def test_a_pass_whose_error_a_new_job_got_is_not_used(spoil):
    def waiting(progress):
        with device.locked():  # As for a picture in its prompt.
            mx.synchronize()
        yield from ()

    model = tiny.model()
    want = model.complete(PROMPT, max_tokens=1).logprob
    model.prefix_cache.clear()
    scheduler = Scheduler(model._engine)
    job = tiny.add_job(scheduler, model, PROMPT, max_tokens=1)
    spoil(mx, "synchronize")
    scheduler.step()
    newcomer = scheduler.add(waiting)
    tiny.add_job(scheduler, model, PROMPT[::-1], max_tokens=1)
    assert finish(scheduler, job).logprob == approx(want, abs=1e-3)
    assert FAULT in str(newcomer.error) and not job.result.usage.cached_tokens


def test_a_logits_processor_does_not_swallow_the_error_of_a_pass(spoil):
    def waiting(tokens, logits):
        mx.eval(logits)
        return logits

    model, prompts = tiny.model(), [PROMPT, PROMPT[::-1]]
    want = [model.complete(each, max_tokens=3).logprob for each in prompts]
    model.prefix_cache.clear()
    spoil(mx, "eval")
    got = model.complete_batch(prompts, max_tokens=3, logits_processors=[waiting])
    assert [each.logprob for each in got] == approx(want, abs=1e-3)


def test_a_program_that_calls_from_its_own_threads_exits_cleanly(checkpoint):
    script = """
import os, sys
os.environ.pop("MLX_DISABLE_COMPILE")
from concurrent.futures import ThreadPoolExecutor
import outlines_mlx
import mlx.core as mx

cleared, clear = [], mx.clear_streams
mx.clear_streams = lambda: cleared.append(clear())
with ThreadPoolExecutor(1) as pool:
    model = pool.submit(outlines_mlx.load, sys.argv[1]).result()
print(len(cleared))
with ThreadPoolExecutor(4) as pool:
    print(len(list(pool.map(lambda text: model.complete(text, max_tokens=4), "abcdefgh"))))
"""
    command = [sys.executable, "-c", script, checkpoint]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "8"]), done.stderr


def test_a_draft_model_whose_passes_raise_is_left_behind(model, monkeypatch):
    def raising(*_):
        raise RuntimeError(FAULT)

    network, tokenizer = model.model, tiny.byte_tokenizer()
    failing = outlines_mlx.from_mlxlm(network, tokenizer, draft_model=network, draft_tokens=3)
    monkeypatch.setattr(failing._engine.draft_model.engine.network, "forward", raising)
    scheduler = Scheduler(failing._engine)
    job = tiny.add_job(scheduler, failing, PROMPT, max_tokens=4)
    for _ in range(20):
        scheduler.step()
    assert job.done and job.result.text == model.complete(PROMPT, max_tokens=4).text


def test_open_jobs_that_a_failure_restarts_get_the_answers_to_their_own_requests(model):
    def ask(job, tokens):
        job.forward = ForwardRequest(tokens, [LogitsQuery(len(tokens), tokens=(9,))])

    scheduler = Scheduler(tiny.set_limits(tiny.model(), pass_cost=1)._engine)
    short, long = OpenJob(), OpenJob()
    ask(short, [5, 6])
    ask(long, PROMPT)
    scheduler.answer([short, long])
    device.count_failure()
    ask(long, [*PROMPT, 7])
    scheduler.answer([long])
    ask(short, [5, 6, 8])
    scheduler.answer([short])
    want = tiny.reference_logprobs(model, [5, 6, 8])[-1, 9]
    assert short.results[0].logprob(9) == approx(want, abs=1e-4)
