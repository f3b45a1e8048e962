"""The calls for asyncio programs, and the worker behind them."""

import asyncio
import threading

import pytest
import tiny
from pytest import approx

from outlines_mlx import PromptError
from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.worker import PAUSE
from outlines_mlx.questions import Predicate

ENDLESS = {"max_tokens": 10_000_000}


@pytest.fixture
def toy():
    model = tiny.toy({"*": {"a": 0.9}})
    model.batch_bytes = 1 << 60
    return model


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def until(is_so):
    while not is_so():
        await asyncio.sleep(0.001)


def test_each_call_equals_its_blocking_twin(model):
    options = {"max_tokens": 9, "temperature": 1, "seed": 2}
    choices, questions = ["red", "New York"], {"cold": Predicate("Is it cold?")}

    async def together():
        return await asyncio.gather(
            model.acomplete("hello", **options),
            model.acomplete("Answer: ", int, chat=False, **options),
            model.arank("hello", choices, prior="N/A"),
            model.adecide("Snow.", questions),
            model.acomplete(""),
            return_exceptions=True,
        )

    text, number, ranking, decision, error = run(together())
    assert text.text == model.complete("hello", **options).text
    assert number.text == model.complete("Answer: ", int, chat=False, **options).text
    expected = model.rank("hello", choices, prior="N/A").probabilities
    assert ranking.probabilities == approx(expected, abs=1e-4)
    expected = model.decide("Snow.", questions)["cold"].probabilities
    assert decision["cold"].probabilities == approx(expected, abs=1e-4)
    assert isinstance(error, PromptError)


def test_concurrent_calls_share_passes_and_cancelling_stops_them(toy, monkeypatch):
    sizes, threads, forward = [], set(), tiny.Bigram.__call__

    def counted(network, inputs, cache=None):
        sizes.append(len(inputs))
        threads.add(threading.current_thread())
        return forward(network, inputs, cache)

    async def scenario():
        tasks = [asyncio.create_task(toy.acomplete("a", **ENDLESS)) for _ in range(4)]
        await until(lambda: sizes[-1:] == [4])
        tasks[0].cancel()
        await until(lambda: len(toy._worker) == 3)

    monkeypatch.setattr(tiny.Bigram, "__call__", counted)
    run(scenario())
    toy._worker.settle()
    assert not len(toy._worker)
    assert [each.is_alive() for each in threads - {threading.current_thread()}] == [False]
    assert run(toy.acomplete("a", max_tokens=2)).text == "aa"


@pytest.mark.parametrize("move", [PAUSE, ForwardRequest([5], [LogitsQuery(1, top=20)] * 1000)])
def test_a_long_step_holds_up_no_other_call(toy, move):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def slow(progress):
        yield move
        has_begun.set()
        assert may_go_on.wait(20)
        (reading,) = yield ForwardRequest([5], [LogitsQuery(1, top=1)])
        return reading.top

    async def scenario():
        waiting = asyncio.create_task(toy._worker.results([slow]))
        await until(has_begun.is_set)
        other = await toy.acomplete("a", max_tokens=3)
        may_go_on.set()
        return other.text, await waiting

    assert run(scenario()) == ("aaa", [toy.mlx_tokenizer.encode("a")])


def test_an_error_in_a_long_step_reaches_its_caller(toy):
    def broken(progress):
        yield PAUSE
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        run(toy._worker.results([broken]))
