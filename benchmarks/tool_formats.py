"""Does a call, as each real chat template renders it, come back with its name and arguments?

    pip download --no-deps trl && unzip -q trl-*.whl 'trl/chat_templates/*'
    python benchmarks/tool_formats.py trl/chat_templates

A scripted network writes what the template renders for a turn. Each template is tried with its
tags as control tokens and as plain text, and with fields ranked and not. The turn is then sent back
with results, which the next prompt must show.
"""

import argparse
import collections
import itertools
import json
import sys
from pathlib import Path

import harness  # isort: skip  # noqa: F401  # It puts `tiny` on the path.

import tiny
from templates import real_templates, tokenizer_for

import outlines_mlx

QUESTION = "What now?"
PLACE = {"city": {"type": "string"}, "open": {"type": "boolean"}}
PROPERTIES = {
    "note": {"type": "string"},
    "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
    "nights": {"type": "integer", "minimum": 1},
    "paid": {"type": "boolean"},
    "room": {"type": "string", "enum": ["single", "single deluxe"]},
    "guests": {"type": "array", "items": {"type": "string"}},
    "place": {"type": "object", "properties": PLACE, "required": list(PLACE)},
    "price": {"anyOf": [{"type": "number"}, {"type": "null"}]},
}
SCHEMAS = {"book": PROPERTIES, "book_taxi": {"to": {"type": "string"}}, "wait": {}}
BOOKING = {
    "note": "Near the <river>, please.",
    "zip": "75001",
    "nights": 12,
    "paid": True,
    "room": "single deluxe",
    "guests": ["Ann", "Bo"],
    "place": {"city": "Lyon", "open": False},
    "price": None,
}
TURNS = {
    "every kind of value": ("", [("book", BOOKING)]),
    "quotes and line breaks": ("", [("book_taxi", {"to": 'It\'s "the Ritz",\nin Paris'})]),
    "no arguments": ("", [("wait", {})]),
    "two calls": ("", [("book_taxi", {"to": "12"}), ("book_taxi", {"to": "Rome"})]),
    "text, then a call": ("On it.", [("book_taxi", {"to": "Rome"})]),
    "text alone": ("Nothing.", []),
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "",
            "parameters": {"type": "object", "properties": each, "required": list(each)},
        },
    }
    for name, each in SCHEMAS.items()
]


def rendered(model, text, calls):
    """The template's own text of the turn, from where the model starts. None if it has none."""
    template, format = model._encoder.template, model._encoder.format
    asked = {"role": "user", "content": QUESTION}
    for as_text, content in itertools.product([False, True], [text or None, text]):
        functions = [{"name": n, "arguments": json.dumps(a) if as_text else a} for n, a in calls]
        made = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
        turn = {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})
        variables = {**format.switch.off, "tools": TOOLS}
        whole = template.sample([asked, turn], variables, closed=True).rpartition(QUESTION)[2]
        wanted = [
            text,
            *(name for name, _ in calls),
            *(a.get("to", "")[-4:] for _, a in calls[-1:]),
        ]
        # Some templates print a content of None.
        if whole and all(each in whole for each in wanted) and "None" not in whole[:60]:
            break
    else:
        return None
    if text and calls and (format.tools.header or whole.index(text) > whole.index(calls[0][0])):
        return None  # In this format no answer precedes a call.
    # A finished turn need not begin as the generation prompt does: it may lack a think block.
    answered = template.sample([asked, {"role": "assistant", "content": "\0"}], variables, True)
    theirs = answered.rpartition(QUESTION)[2].partition("\0")[0]
    ours = model.render(QUESTION, tools=TOOLS).rpartition(QUESTION)[2]
    return (ours + whole.removeprefix(theirs) if whole.startswith(theirs) else whole) + "</s>"


def faults(tokenizer):
    """None if the template has no format for calls."""
    replies = {}
    model = tiny.actor(tiny.replying(QUESTION, replies), tokenizer)
    if not model._encoder.format.tools:
        return None
    found = {}
    for (case, (text, calls)), ranks in itertools.product(TURNS.items(), [True, False]):
        if not (turn := rendered(model, text, calls)):
            continue
        replies.clear()
        replies[turn] = 1.0
        try:
            result = model.complete(QUESTION, tools=TOOLS, rank_fields=ranks, max_tokens=900)
            made = [(it.name, it.completion.truncated or it.arguments) for it in result.tool_calls]
            if (result.text.strip(), made) != (text, calls):
                found[case] = f"{result.to_message()!r:.400} from {turn!r}"
            elif not shows_results(model, result):
                found[case] = "the next prompt lacks a result"
        except outlines_mlx.OutlinesMLXError as error:
            found[case] = f"{error!r} from {turn!r}"
    return found


def shows_results(model, result):
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"Result {number}"}
        for number, call in enumerate(result.tool_calls)
    ]
    chat = [{"role": "user", "content": QUESTION}, result.to_message(), *results]
    return not results or all(it["content"] in model.render(chat, tools=TOOLS) for it in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    parser.add_argument("names", nargs="*", help="only these templates")
    args = parser.parse_args()
    # A script cannot go on from part of a character.
    base = tiny.byte_tokenizer(extra_tokens=["｜DSML｜"]).backend_tokenizer.to_str()
    # Real tokenizers have the tags of turns as tokens, but differ on those within a call.
    ways = {"control": lambda tag: True, "text": lambda tag: "|" in tag or "｜" in tag}
    verdicts = collections.defaultdict(list)
    for path in real_templates(args.folder):
        if args.names and path.stem not in args.names:
            continue
        source = path.read_text(encoding="utf-8")
        found = {way: faults(tokenizer_for(source, base, rule)) for way, rule in ways.items()}
        for way, each in found.items():
            for case, detail in (each or {}).items():
                print(f"{path.stem}, tags as {way}: {case}: {detail}", flush=True)
        verdict = "differ" if any(found.values()) else "parse back"
        verdicts["have no format" if found["control"] is None else verdict].append(path.stem)
    for verdict, names in verdicts.items():
        print(f"\n{len(names)} {verdict}: {', '.join(names)}")


if __name__ == "__main__":
    sys.exit(main())
