"""How many short tool loops a real model ends rightly, through the server and the openai client.

    python benchmarks/tool_loops.py [--model M] [--half tuning|held-out] [--clients]

The wording of the tool prompts is chosen on the tuning half. A loop ends rightly if it ends
in text within the turns, has made the calls that it needs, and its answer has what the tools said.
One that needs no call may make none, no call may be made twice, and a stock refusal is wrong.
"""

import argparse
import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
from tool_scenarios import FUNCTIONS, HALVES, KINDS, REFUSAL, TOOLS, WEATHER

import outlines_mlx
from outlines_mlx.server import Server

AT_ONCE = 16  # loops
DESCRIBED = [each["function"] for each in TOOLS["tuning"]]


def loop(client, tools, case, turns):
    """The calls that were made, and the answer. It is None if the loop was given up."""
    messages, made = [{"role": "user", "content": case.question}], []
    for _ in range(turns):
        (choice,) = client.chat.completions.create(
            model="any", messages=messages, tools=tools, max_tokens=64
        ).choices
        if choice.finish_reason != "tool_calls":
            return made, None if choice.message.tool_calls else choice.message.content
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            (argument,) = json.loads(call.function.arguments).values()
            made.append(f"{call.function.name}:{argument}")
            result = FUNCTIONS[call.function.name](argument)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not case.calls or len(set(made)) < len(made):
            break
    return made, None


def is_right(case, made, answer):
    has_called = set(case.calls) <= set(made) if case.calls else not made
    if not has_called or answer is None or re.search(REFUSAL, answer, re.I):
        return False
    return all(re.search(fact, answer, re.I) for fact in case.facts)


def by_anthropic(url, question):
    import anthropic

    tools = [
        anthropic.beta_tool(FUNCTIONS[it["name"]], input_schema=it["parameters"])
        for it in DESCRIBED
    ]
    sdk = anthropic.Anthropic(base_url=url, api_key="unused", timeout=3600, max_retries=0)
    asked = {"model": "any", "messages": [{"role": "user", "content": question}], "max_tokens": 64}
    runner = sdk.beta.messages.tool_runner(**asked, tools=tools, max_iterations=4)
    return runner.until_done().content[0].text


def by_pydantic_ai(url, question):
    from pydantic_ai import Agent, Tool, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    tools = [
        Tool.from_schema(FUNCTIONS[it["name"]], it["name"], it["description"], it["parameters"])
        for it in DESCRIBED
    ]
    model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=connect_async(url)))
    agent = Agent(model, tools=tools, model_settings={"max_tokens": 64})
    return asyncio.run(agent.run(question, usage_limits=UsageLimits(request_limit=4))).output


def by_agents_sdk(url, question):
    import agents

    def tool(name, description, parameters):
        async def call(context, arguments):
            return FUNCTIONS[name](**json.loads(arguments))

        return agents.FunctionTool(name, description, parameters, call, strict_json_schema=False)

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        "Assistant",
        model=agents.OpenAIResponsesModel("any", connect_async(url)),
        model_settings=agents.ModelSettings(max_tokens=64),
        tools=[tool(**each) for each in DESCRIBED],
    )
    return asyncio.run(agents.Runner.run(agent, question, max_turns=4)).final_output


def connect_async(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600, max_retries=0)


def try_client(by_client, url, city):
    answer = by_client(url, f"How warm is it in {city}?")
    print(
        by_client.__name__,
        "right" if str(WEATHER[city]) in answer else "WRONG",
        repr(answer),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--half", nargs="+", choices=list(HALVES), default=list(HALVES))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tool-format")
    parser.add_argument("--clients", action="store_true", help="a loop under three more clients")
    arguments = parser.parse_args()
    chosen = {"tool_format": arguments.tool_format} if arguments.tool_format else {}
    model = outlines_mlx.load(arguments.model, **chosen)
    cases = [(half, case) for half in arguments.half for case in HALVES[half]]

    def run(half, case):
        made, answer = loop(client, TOOLS[half], case, arguments.turns)
        verdict = is_right(case, made, answer)
        line = f"{half} {'right' if verdict else 'WRONG'} {case.question} {made} {answer!r}\n"
        print(line, end="", flush=True)
        return half, case.kind, verdict, bool(set(made) - set(case.calls))

    with Server(model, port=0, log_level="error").in_background() as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600, max_retries=0)
        # So that every loop finds the tools in the prefix cache.
        hello = [{"role": "user", "content": "."}]
        for tools in map(TOOLS.get, arguments.half):
            client.chat.completions.create(model="any", messages=hello, tools=tools, max_tokens=1)
        clients = {by_anthropic: "Lima", by_pydantic_ai: "Cairo", by_agents_sdk: "Tokyo"}
        with ThreadPoolExecutor(AT_ONCE) as pool:
            wanted = clients.items() if arguments.clients else ()
            loops = [pool.submit(try_client, by_client, url, city) for by_client, city in wanted]
            outcomes = list(pool.map(run, *zip(*cases, strict=True)))
    for group in (*arguments.half, *KINDS):
        verdicts = [verdict for *groups, verdict, _ in outcomes if group in groups]
        print(f"{group}: {sum(verdicts)} of {len(verdicts)}")
    print(f"loops with a call that was not needed: {sum(it[-1] for it in outcomes)}")
    for each in loops:
        each.result()


if __name__ == "__main__":
    main()
