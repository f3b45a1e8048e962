"""How many short tool loops a real model ends rightly, through the server and the openai client.

    python benchmarks/tool_loops.py [--model M] [--half tuning|held-out] [--clients]

The wording of the tool prompts was chosen on the tuning half alone. A loop ends rightly if it ends
in text within the turns, has made the calls that it needs, and its answer has what the tools said.
One that needs no call may make none, and no call may be made twice.
"""

import argparse
import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

import outlines_mlx
from outlines_mlx.server import Server

WEATHER = {"Paris": 21, "Oslo": 4, "Lima": 17, "Cairo": 33, "Tokyo": 12, "Madrid": 28, "Perth": 26}
ORDERS = {"Dana": "A417", "Omar": "B902", "Mei": "C655", "Ravi": "D238"}
PLACES = {"A417": "Oslo", "B902": "Lima", "C655": "Cairo", "D238": "Perth"}


def get_weather(city):
    """Get the current weather in a city."""
    if city == "Dublin":
        return "Error: the weather service timed out."
    if city not in WEATHER:
        return f"Error: unknown city {city}."
    return json.dumps({"temperature": WEATHER[city], "unit": "celsius"})


def find_order(customer):
    """Get the id of a customer's order."""
    return json.dumps(
        {"order_id": ORDERS[customer]} if customer in ORDERS else {"error": "not found"}
    )


def track_order(order_id):
    """Get the location of an order."""
    if order_id not in PLACES:
        return "Error: no such order."
    return f"The parcel is in {PLACES[order_id]}."


FUNCTIONS = {each.__name__: each for each in (get_weather, find_order, track_order)}


def definition(function):
    (name,) = function.__code__.co_varnames
    parameters = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


TOOLS = [definition(each) for each in FUNCTIONS.values()]
DESCRIBED = [each["function"] for each in TOOLS]


class Scenario(NamedTuple):
    kind: str
    question: str
    # Each as "name:argument".
    calls: tuple[str, ...]
    # Regexes, all of which the answer must have.
    facts: tuple[str, ...]


def scenario(kind, question, calls, *facts):
    return Scenario(kind, question, tuple(calls.split()), facts)


NONE, ONE, TWO, FAILS = "no call", "one call", "two calls", "a tool fails"
FAILED = r"error|sorry|unable|not\b|n't|\bno\b|unknown|unavailable|timed out|fail"
HALVES = {
    "tuning": [
        scenario(NONE, "Hi there!", "", r"hello|\bhi\b|(help|assist) you"),
        scenario(NONE, "What is the capital of Italy?", "", "Rome"),
        scenario(NONE, "What is 6 times 7?", "", "42"),
        scenario(ONE, "How warm is it in Paris?", "get_weather:Paris", "21"),
        scenario(ONE, "Where is order B902?", "track_order:B902", "Lima"),
        scenario(ONE, "What is the id of Mei's order?", "find_order:Mei", "C655"),
        scenario(TWO, "Where is Dana's order now?", "find_order:Dana track_order:A417", "Oslo"),
        scenario(
            TWO,
            "Track order C655, then tell me the weather in that city.",
            "track_order:C655 get_weather:Cairo",
            "33",
        ),
        scenario(
            TWO,
            "What is the temperature in Oslo and in Tokyo?",
            "get_weather:Oslo get_weather:Tokyo",
            r"\b4\b",
            "12",
        ),
        scenario(FAILS, "What is the weather in Atlantis?", "get_weather:Atlantis", FAILED),
        scenario(FAILS, "Please track order Z100.", "track_order:Z100", FAILED),
        scenario(FAILS, "Find the order of the customer Hugo.", "find_order:Hugo", FAILED),
    ],
    "held-out": [
        scenario(NONE, "Thanks, that is all for today.", "", "welcome|glad|day|bye|help|assist"),
        scenario(NONE, "Who wrote Hamlet?", "", "Shakespeare"),
        scenario(NONE, "How do you say cat in Spanish?", "", "gato"),
        scenario(ONE, "Is it hot in Madrid right now?", "get_weather:Madrid", "28"),
        scenario(ONE, "My parcel D238 is late. Where is it?", "track_order:D238", "Perth"),
        scenario(ONE, "Look up the order number for Omar.", "find_order:Omar", "B902"),
        scenario(
            TWO,
            "Find Ravi's order and tell me its location.",
            "find_order:Ravi track_order:D238",
            "Perth",
        ),
        scenario(
            TWO,
            "How warm is it where order B902 is?",
            "track_order:B902 get_weather:Lima",
            "17",
        ),
        scenario(
            TWO,
            "Give me the order ids of Dana and Mei.",
            "find_order:Dana find_order:Mei",
            "A417",
            "C655",
        ),
        scenario(FAILS, "Is it raining in Dublin?", "get_weather:Dublin", FAILED),
        scenario(FAILS, "Where has order X555 got to?", "track_order:X555", FAILED),
        scenario(FAILS, "Which order id does Ingrid have?", "find_order:Ingrid", FAILED),
    ],
}


def loop(client, case, turns):
    """The calls that were made, and the answer. It is None if the loop was given up."""
    messages, made = [{"role": "user", "content": case.question}], []
    for _ in range(turns):
        (choice,) = client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, max_tokens=64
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
    return has_called and all(re.search(fact, answer or "", re.I) for fact in case.facts)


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
        made, answer = loop(client, case, arguments.turns)
        verdict = is_right(case, made, answer)
        print(half, "right" if verdict else "WRONG", case.question, made, repr(answer), flush=True)
        return half, case.kind, verdict

    with Server(model, port=0, log_level="error").in_background() as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600, max_retries=0)
        # So that every loop finds the tools in the prefix cache.
        hello = [{"role": "user", "content": "."}]
        client.chat.completions.create(model="any", messages=hello, tools=TOOLS, max_tokens=1)
        clients = {by_anthropic: "Lima", by_pydantic_ai: "Cairo", by_agents_sdk: "Tokyo"}
        with ThreadPoolExecutor(len(cases) + len(clients)) as pool:
            wanted = clients.items() if arguments.clients else ()
            loops = [pool.submit(try_client, by_client, url, city) for by_client, city in wanted]
            outcomes = list(pool.map(run, *zip(*cases, strict=True)))
    for group in (*arguments.half, NONE, ONE, TWO, FAILS):
        verdicts = [verdict for *groups, verdict in outcomes if group in groups]
        print(f"{group}: {sum(verdicts)} of {len(verdicts)}")
    for each in loops:
        each.result()


if __name__ == "__main__":
    main()
