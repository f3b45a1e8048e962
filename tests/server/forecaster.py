"""A scripted model that does what the recipes for frameworks ask, which a small one cannot."""

import json
import re
from pathlib import Path

import templates

RECIPES = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
TICKET, PARIS = {"team": "billing", "urgent": True}, {"city": "Paris"}
# What each recipe prints. Only the tool knows the temperature.
PRINTED = ["team='billing' urgent=True", "It is 21 degrees."]


def call(name, arguments):
    return f"<call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</call>"


def _reply(chat):
    degrees = re.search(r"(\d+) degrees in Paris", chat)
    forecast = degrees and f"It is {degrees[1]} degrees."
    if "Your output fields are:" in chat:
        return _for_dspy(chat, forecast)
    if "charged twice" in chat:
        tool = re.match(r'\{"name": "(\w+)"', chat)
        return call(tool[1], TICKET) if tool else json.dumps(TICKET)
    return forecast or call("get_weather", PARIS)


def _for_dspy(chat, forecast):
    """It reads its fields, calls included, from between tags."""
    name, arguments = ("submit", {"answer": forecast}) if forecast else ("get_weather", PARIS)
    if "charged twice" in chat:
        return "<ticket>\n<team>\nbilling\n</team>\n<urgent>\ntrue\n</urgent>\n</ticket>"
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>\nOn.\n</next_thought>\n<tool_calls>\n{calls}\n</tool_calls>"


def model():
    return templates.actor(templates.CALLS["json"], lambda chat: {_reply(chat) + "<|im_end|>": 1})


def recipe(heading, url):
    """The page's first block of code, and then the one under `heading`."""
    shared = re.search(r"```python\n(.*?)```", RECIPES, re.DOTALL)[1]
    own = re.search(rf"## {heading}\n.*?```python\n(.*?)```", RECIPES, re.DOTALL)[1]
    return f"{shared}\n{own}".replace("http://127.0.0.1:8080", url)
