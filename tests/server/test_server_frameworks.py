"""The recipes for the frameworks that install lightly. benchmarks/ runs them all."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import forecaster
import pytest
from serving import served


@pytest.mark.parametrize("heading", ["pydantic-ai", "OpenAI Agents SDK"])
def test_a_structured_answer_and_a_tool_loop(heading, capsys, monkeypatch):
    def run(code):
        with asyncio.Runner():  # Both frameworks would leave their event loop open.
            exec(compile(code, heading, "exec", dont_inherit=True), {"__name__": "recipe"})

    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    with served(forecaster.model()) as client, ThreadPoolExecutor(1) as thread:
        thread.submit(run, forecaster.recipe(heading, client.url)).result()
    assert capsys.readouterr().out.splitlines() == forecaster.PRINTED
